"""The errors that a command shows as one message, without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class CapReached(UserError):
    """The next calls would pass a limit on calls, tokens or money."""
