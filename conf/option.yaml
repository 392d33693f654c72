# Empty, so that one option of a group can be composed alone.
