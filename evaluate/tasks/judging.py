"""Puts a yes-or-no question to a judge."""

from evaluate.models.lockstep import CallFailed, call
from evaluate.models.protocol import Failure, Model, Request, Turn
from evaluate.tasks.choices import affirmed


async def holds(judge: Model, turn: Turn) -> bool:
    """A judge that says neither fails the row, which is not the student's fault."""
    if judge.info().abilities.continuations:
        yes, no = (await call(judge, Request((turn,), continuations=("Yes", "No")))).scores
        return yes > no
    reply = await call(judge, Request((turn,), max_tokens=8))
    if (verdict := affirmed(reply.text)) is None:
        raise CallFailed(Failure("malformed", f"the judge said {reply.text!r} instead of yes or no"))
    return verdict
