"""Writes an experience as one Python file: `standalone`, after the source of every module that it needs."""

import ast
import inspect
import logging
import pprint
import re
from importlib import import_module, resources

from evaluate.errors import UserError
from evaluate.files import digest
from optimize import prompts
from optimize.experience import Experience
from optimize.exports import importer, standalone

_OURS = r"(?:evaluate|optimize)\b"


def as_python(experience: Experience, file_name: str) -> str:
    _check_portable(experience)
    sources: dict[str, str] = {}
    for name in [*_imported(inspect.getsource(standalone)), *experience.modules()]:
        _carry(name, sources)
    package = f"_visual_o1_{digest(sources)[:8]}"

    def relocated(source: str) -> str:
        return re.sub(rf"(?m)^(\s*from )(?={_OURS})", rf"\1{package}.", source)

    carried = "".join(f"\n{name!r}: {_literal(relocated(source))},\n" for name, source in sources.items())
    _, introduction, program = inspect.getsource(standalone).split('"""', 2)
    file_name = re.sub(r"[^\w.-]", "_", file_name)
    introduction = introduction.replace("THIS_FILE", file_name).replace("THIS_MODULE", file_name.removesuffix(".py"))
    content = experience.model_dump(mode="json", exclude={"source": {"learned_from"}})
    literal = pprint.pformat(content, width=120, sort_dicts=False)
    return "".join(
        [
            f'"""{introduction}"""',
            inspect.getsource(importer).split('"""', 2)[2],
            f"\n\nCarriedModules({package!r}, {{{carried}}})",
            relocated(program).replace("EXPERIENCE: dict[str, Any] = {}", f"EXPERIENCE: dict[str, Any] = {literal}"),
        ]
    )


def _check_portable(experience: Experience) -> None:
    refusal = (
        "format=python cannot run {}. A chat endpoint can run what optimize learns with search.portable=true. "
        "format=mlflow runs any experience."
    )
    if "continuations" in experience.strategy.needs:
        raise UserError(refusal.format("a part that scores the likelihood of given answers"))
    if experience.task_settings.get("pick") == "marks":
        raise UserError(refusal.format("Set-of-Mark, which draws regions; learn with task.pick=crops"))
    if "logprob" in experience.strategy.needs:
        logging.getLogger(__name__).warning(
            "The experience weighs answers by their log-probabilities, which the endpoint must give. "
            "search.portable=true learns one that needs none."
        )


def _carry(name: str, sources: dict[str, str]) -> None:
    """Adds the module, and those of ours that it imports when it loads."""
    if name in sources:
        return
    sources[name] = inspect.getsource(import_module(name))
    if name == prompts.__name__:
        files = sorted(file.name for file in resources.files(prompts).iterdir() if file.name.endswith(".txt"))
        texts = {file.removesuffix(".txt"): prompts.prompt(file.removesuffix(".txt")) for file in files}
        sources[name] += f"\n\nprompt = {pprint.pformat(texts, width=120)}.__getitem__\n"
    for other in _imported(sources[name]):
        _carry(other, sources)


def _imported(source: str) -> list[str]:
    modules = [node.module or "" for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    return [module for module in modules if re.match(_OURS, module)]


def _literal(source: str) -> str:
    return repr(source) if "'''" in source or not source.endswith("\n") else f"r'''{source}'''"
