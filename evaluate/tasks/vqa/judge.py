"""A model decides whether an answer meets a rubric."""

import json
import re
from collections.abc import Sequence

from evaluate.models.lockstep import CallFailed, call
from evaluate.models.protocol import Failure, Model, Request, Turn

DEFAULT_RUBRIC = "The answer is correct if it says the same as a reference, in any wording."


async def judged(judge: Model, rubric: str, question: str, answer: str, references: Sequence[str]) -> float:
    """1 or 0. The texts are quoted, so that an answer cannot pose as a part of the prompt."""
    if not answer.strip():
        return 0.0
    texts = {"Question": question, "References": list(dict.fromkeys(references)), "Answer": answer}
    quoted = "\n".join(f"{label}: {json.dumps(text, ensure_ascii=False)}" for label, text in texts.items())
    turns = (Turn("user", f"{rubric}\n\n{quoted}\n\nIs the answer correct? Reply yes or no."),)
    if judge.info().abilities.continuations:
        yes, no = (await call(judge, Request(turns, continuations=("Yes", "No")))).scores
        return float(yes > no)
    reply = await call(judge, Request(turns, max_tokens=8))
    if not (verdict := re.match(r"\W*(yes|no)\b", reply.text.lower())):
        raise CallFailed(Failure("malformed", f"the judge said {reply.text!r} instead of yes or no"))
    return float(verdict[1] == "yes")
