"""A model decides whether an answer meets a rubric."""

import json
from collections.abc import Sequence

from evaluate.models.protocol import Model, Turn
from evaluate.tasks.judging import holds

DEFAULT_RUBRIC = "The answer is correct if it says the same as a reference, in any wording."


async def judged(judge: Model, rubric: str, question: str, answer: str, references: Sequence[str]) -> float:
    """1 or 0. The texts are quoted, so that an answer cannot pose as a part of the prompt."""
    if not answer.strip():
        return 0.0
    texts = {"Question": question, "References": list(dict.fromkeys(references)), "Answer": answer}
    quoted = "\n".join(f"{label}: {json.dumps(text, ensure_ascii=False)}" for label, text in texts.items())
    return float(await holds(judge, Turn("user", f"{rubric}\n\n{quoted}\n\nIs the answer correct? Reply yes or no.")))
