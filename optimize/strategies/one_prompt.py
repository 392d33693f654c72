"""A strategy as one prompt to paste, where it is no more than that."""

from optimize.strategies.composed import Composed, lessons_in, part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.protocol import Prompt


def as_one_prompt(strategy: Plain) -> Prompt | None:
    """Returns the prompt that sends the same requests, if there is one."""
    if not isinstance(strategy, Composed):
        return strategy.prompt if type(strategy) is Direct else None
    lessons = lessons_in(strategy)
    fields = part_in(strategy, Fields)
    if fields:
        has_other_parts = any(part not in (lessons, fields) for part in strategy.parts)
        if fields.asking != "in one call" or len(fields.forms) > 1 or has_other_parts:
            return None
        return fields.one_prompt(fields.forms[0], strategy.prompt, lessons or Lessons())
    if lessons and lessons.way == "prompt" and strategy.parts == (lessons,):
        return lessons.pasted(strategy.prompt)
    return None
