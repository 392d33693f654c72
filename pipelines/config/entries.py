"""What the user names for scoring: strategies, experiences, adapters, and the rows that none of them has seen."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import read_text
from optimize.baselines.lora import AdapterCard
from optimize.experience import SUFFIXES, Experience
from optimize.learning.paper import Arm
from optimize.learning.rows import hashes_of
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import advice_in
from optimize.strategies.protocol import Strategy
from pipelines.config.compose import Config, build, listed
from pipelines.config.settings import ScoringSettings, Section
from pipelines.tracking.registry import load_experience

log = logging.getLogger("pipelines")


class ReasoningLimits(Section):
    budget: int | None = Field(ge=1)
    max_tokens: int | None = Field(ge=1)


class EvaluateSettings(ScoringSettings):
    strategies: list[Any]
    experience: Any
    adapter: str | list[str] | None
    predictions: str | list[str] | None
    baseline: str | None
    keep_seen: bool
    reasoning: ReasoningLimits
    arms: dict[str, Arm]
    disambiguator: Any = None
    decider: Any = None


def experience_of(reference: Any, settings: Any, config: Config, selected: bool = False) -> Experience:
    """From an object, a file, a run's folder or id, `latest` or an alias. An alias is of the task that was named."""
    if isinstance(reference, Experience):
        return reference
    if not isinstance(reference, str):
        raise UserError(f"An experience cannot be a {type(reference).__name__}. Give an Experience, or its path.")
    task = build("task", settings.task).name if "task" in config.given else None
    return load_experience(reference, settings.mlflow, task, selected)


def entry_names(kind: str, references: Sequence[Any]) -> list[str]:
    """One alone is named by its kind, and each of several by as little of its path as tells them apart."""
    if len(references) == 1:
        return [kind]
    paths = [Path(one) if isinstance(one, str) else Path(str(n)) for n, one in enumerate(references, 1)]
    for labels in ([path.stem for path in paths], [path.name for path in paths], [str(path) for path in paths]):
        if len(set(labels)) == len(labels):
            return [f"{kind}: {label}" for label in labels]
    raise UserError(f"{kind} names the same one twice. Leave one out.")


class Sources:
    """The files that the user named."""

    def __init__(self, settings: EvaluateSettings, config: Config) -> None:
        texts = [_advice(Path(one)) for one in listed(settings.experience) if _is_text_file(one)]
        if len(texts) > 1:
            raise UserError("experience takes one text file. Score the others in runs of their own, with baseline=.")
        given = [one for one in listed(settings.experience) if not _is_text_file(one)]
        self.references = dict(zip(entry_names("experience", given), given, strict=True))
        self.experiences = {name: experience_of(one, settings, config) for name, one in self.references.items()}
        self.first = next(iter(self.experiences.values()), None)
        """Its task, its student and the prompt that it was learned against hold for the whole run."""
        self.text = texts[0] if texts else advice_in(self.first.strategy if self.first else None)
        """For the empirical strategies: the user's own, or that of the first experience."""
        cards = [AdapterCard.find(Path(folder)) for folder in listed(settings.adapter)]
        names = ["adapter"] if len(cards) == 1 else [f"adapter, {card.augmentation}" for _, card in cards]
        if len(set(names)) < len(names):
            names = [f"adapter {number}" for number in range(1, len(cards) + 1)]
        self.adapters = dict(zip(names, cards, strict=True))
        self.learned_from = {digest for one in self.experiences.values() for digest in one.source.learned_from}
        self.learned_from.update(*(card.learned_from for _, card in cards))

    def unseen(self, samples: Sequence[Sample]) -> list[Sample]:
        """Those whose photos were not learned from, and are no copies of any here that was."""
        seen = {sample.group for sample in samples if not self.learned_from.isdisjoint(hashes_of(sample))}
        if not (rows := [sample for sample in samples if sample.group not in seen]):
            raise UserError("All of these images were learned from. Use data.split=test, or keep_seen=true.")
        if len(rows) < len(samples):
            log.info("%d rows are left out, since their images were learned from.", len(samples) - len(rows))
        return rows


def _is_text_file(reference: Any) -> bool:
    return isinstance(reference, str) and Path(reference).is_file() and Path(reference).suffix.lower() not in SUFFIXES


def _advice(file: Path) -> str:
    text = read_text(file).strip()
    if not text:
        raise UserError(f"{file} is empty. Write in it what the student should do with an instruction.")
    if re.search(r"\{instruction\??\}", text):
        raise UserError(
            f"{file} is a text export or another prompt, and no experience. Give it as prompt.template, "
            "or export with format=yaml, edit that file, and give it as the experience."
        )
    return text


def named_strategies(config: Config, wanted: Sequence[Any], prompt: Prompt) -> dict[str, Strategy]:
    """Each is the name of a file in strategy/, or in Python a class or an object, which has a prompt of its own."""
    strategies: dict[str, Strategy] = {}
    for one in wanted:
        if isinstance(one, str):
            strategies[one] = build(one, config.option("strategy", one), prompt=prompt)
            continue
        strategy = one(prompt=prompt) if isinstance(one, type) else one
        if not hasattr(strategy, "max_calls"):
            raise UserError(f"strategies holds {one!r:.60}. Give a name, or a strategy with max_calls and answer.")
        name = type(strategy).__name__
        strategies[f"{name} {len(strategies) + 1}" if name in strategies else name] = strategy
    return strategies


def strategies_of(config: Config, settings: EvaluateSettings, prompt: Prompt, sources: Sources) -> dict[str, Strategy]:
    """By the name of their entry. Where several are compared, direct is among them."""
    wanted = list(settings.strategies)
    if sources.text and not sources.experiences and not any(str(one).startswith("empirical") for one in wanted):
        wanted.append("empirical")
    nothing = not (wanted or sources.experiences or sources.adapters or settings.predictions)
    several = len(set(map(str, wanted))) > 1 or len(sources.experiences) > 1
    if "direct" not in wanted and (nothing or several or settings.arms):
        wanted.insert(0, "direct")
    wishes = settings.reasoning.model_dump(exclude_none=True)  # for whichever strategies have these fields
    if settings.ablation.no_synthesis:
        wishes["synthesis"] = None
    if settings.ablation.no_reflection:
        wishes["reflection"] = False
    elif sources.text:
        wishes["experience"] = sources.text
    strategies = named_strategies(config, wanted, prompt)
    for name, strategy in strategies.items():
        if isinstance(strategy, BaseModel) and name in wanted:
            update = {key: value for key, value in wishes.items() if key in type(strategy).model_fields}
            strategies[name] = strategy.model_copy(update=update)
    adapters = {name: Direct(prompt=card.prompt or prompt) for name, (_, card) in sources.adapters.items()}
    frozen: Mapping[str, Any] = {name: experience.strategy for name, experience in sources.experiences.items()}
    return {**strategies, **frozen, **adapters}
