"""Writes an experience as one Python file: `standalone`, with the experience and the image code put into it."""

import logging
import pprint
import re
from pathlib import Path

from evaluate.data import portable
from evaluate.errors import UserError
from optimize.experience import Experience


def as_python(experience: Experience, file_name: str) -> str:
    parts = {
        "the rule `likelihood`, which scores continuations": "continuations" in experience.strategy.needs,
        "Set-of-Mark, which draws regions; learn with task.pick=crops": experience.task_settings.get("pick") == "marks",
    }
    if part := next((name for name, used in parts.items() if used), None):
        raise UserError(
            f"format=python cannot run {part}. A chat endpoint can run what optimize learns with "
            "search.portable=true. format=mlflow runs any experience."
        )
    if "logprob" in experience.strategy.needs:
        logging.getLogger(__name__).warning(
            "The experience weighs answers by their log-probabilities, which the endpoint must give. "
            "search.portable=true learns one that needs none."
        )
    content = experience.model_dump(mode="json", exclude={"source": {"learned_from"}})
    name = re.sub(r"[^\w.-]", "_", file_name)
    source = Path(__file__).with_name("standalone.py").read_text(encoding="utf-8")
    source = source.replace("THIS_FILE", name).replace("THIS_MODULE", name.removesuffix(".py"))
    images = Path(portable.__file__).read_text(encoding="utf-8").split('"""', 2)[2].strip()
    source = re.sub(r"from evaluate\.data\.portable import .*", lambda _: f"{images}\n", source)
    literal = pprint.pformat(content, width=120, sort_dicts=False)
    return source.replace("EXPERIENCE: dict[str, Any] = {}", f"EXPERIENCE: dict[str, Any] = {literal}")
