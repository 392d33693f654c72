"""What the user names for scoring: strategies, experiences, adapters, and the rows that none of them has seen."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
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
from pipelines.tracking.lookup import load_experience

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
    """`reference` is an object, a file, a run's folder or id, `latest`, or an alias of the task that was named."""
    if isinstance(reference, Experience):
        return reference
    if not isinstance(reference, str):
        raise UserError(f"An experience cannot be a {type(reference).__name__}. Give an Experience, or its path.")
    task = build("task", settings.task).name if "task" in config.given else None
    return load_experience(reference, settings.mlflow, task, selected)


def entry_names(kind: str, references: Sequence[Any]) -> list[str]:
    """One entry alone is named by its kind, and each of several by as little of its path as tells them apart."""
    if len(references) == 1:
        return [kind]
    # An object has no path, and goes by its place in the list.
    paths = [Path(one if isinstance(one, str) else str(number)) for number, one in enumerate(references, 1)]
    stems = [path.stem for path in paths]
    file_names = [path.name for path in paths]
    whole_paths = [str(path) for path in paths]
    for labels in (stems, file_names, whole_paths):
        if len(set(labels)) == len(labels):
            return [f"{kind}: {label}" for label in labels]
    raise UserError(f"{kind} names the same one twice. Leave one out.")


@dataclass(frozen=True, slots=True)
class Adapter:
    folder: Path
    card: AdapterCard


class Sources:
    """The files that the user named. Experiences and adapters go by the names of their entries."""

    def __init__(self, settings: EvaluateSettings, config: Config) -> None:
        texts = [_advice(Path(one)) for one in listed(settings.experience) if _is_text_file(one)]
        if len(texts) > 1:
            raise UserError("experience takes one text file. Score the others in runs of their own, with baseline=.")
        given = [one for one in listed(settings.experience) if not _is_text_file(one)]
        self.references = dict(zip(entry_names("experience", given), given, strict=True))
        """How the user named each experience."""
        self.experiences = {name: experience_of(one, settings, config) for name, one in self.references.items()}
        self.first = next(iter(self.experiences.values()), None)
        """Its task, its student and the prompt that it was learned against hold for the whole run."""
        self.text = advice_in(self.first.strategy if self.first else None)
        """The advice for the empirical strategies: the user's own, or else that of the first experience."""
        if texts:
            self.text = texts[0]
        self.adapters = _adapters(listed(settings.adapter))
        cards = [adapter.card for adapter in self.adapters.values()]
        self.first_card = cards[0] if cards else None
        self.learned_from = {digest for one in self.experiences.values() for digest in one.source.learned_from}
        self.learned_from |= {digest for card in cards for digest in card.learned_from}

    def unseen(self, samples: Sequence[Sample]) -> list[Sample]:
        """Returns the rows whose photos were not learned from, and are no copies of any here that was."""
        seen = {sample.group for sample in samples if not self.learned_from.isdisjoint(hashes_of(sample))}
        rows = [sample for sample in samples if sample.group not in seen]
        if not rows:
            raise UserError("All of these images were learned from. Use data.split=test, or keep_seen=true.")
        if len(rows) < len(samples):
            log.info("%d rows are left out, since their images were learned from.", len(samples) - len(rows))
        return rows


def _adapters(folders: Sequence[str]) -> dict[str, Adapter]:
    """Several adapters are named by their augmentation, or numbered where that does not tell them apart."""
    adapters = [Adapter(*AdapterCard.find(Path(folder))) for folder in folders]
    if len(adapters) == 1:
        return {"adapter": adapters[0]}
    by_augmentation = {f"adapter, {adapter.card.augmentation}": adapter for adapter in adapters}
    if len(by_augmentation) == len(adapters):
        return by_augmentation
    return {f"adapter {number}": adapter for number, adapter in enumerate(adapters, 1)}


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
    """Each of `wanted` names a file in strategy/, or in Python is a class or an object. An object keeps its prompt."""
    strategies: dict[str, Strategy] = {}
    for one in wanted:
        if isinstance(one, str):
            strategies[one] = build(one, config.option("strategy", one), prompt=prompt)
            continue
        strategy = one(prompt=prompt) if isinstance(one, type) else one
        if not hasattr(strategy, "max_calls"):
            raise UserError(f"strategies holds {one!r:.60}. Give a name, or a strategy with max_calls and answer.")
        name = type(strategy).__name__
        if name in strategies:
            name = f"{name} {len(strategies) + 1}"
        strategies[name] = strategy
    return strategies


def strategies_of(config: Config, settings: EvaluateSettings, prompt: Prompt, sources: Sources) -> dict[str, Strategy]:
    """Returns all that a model is to answer with, by the name of its entry."""
    wanted = _wanted_strategies(settings, sources)
    wishes = _wishes(settings, sources)
    strategies = named_strategies(config, wanted, prompt)
    for name, strategy in strategies.items():
        if isinstance(strategy, BaseModel) and name in wanted:  # the user's own object stays as it is
            update = {key: value for key, value in wishes.items() if key in type(strategy).model_fields}
            strategies[name] = strategy.model_copy(update=update)
    for name, experience in sources.experiences.items():
        strategies[name] = experience.strategy
    for name, adapter in sources.adapters.items():
        strategies[name] = Direct(prompt=adapter.card.prompt or prompt)
    return strategies


def _wanted_strategies(settings: EvaluateSettings, sources: Sources) -> list[Any]:
    """A text file of advice brings in empirical. Where several are compared, or none is named, direct is added."""
    wanted = list(settings.strategies)
    if sources.text and not sources.experiences and not any(str(one).startswith("empirical") for one in wanted):
        wanted.append("empirical")
    names_nothing = not (wanted or sources.experiences or sources.adapters or settings.predictions)
    names_several = len({str(one) for one in wanted}) > 1 or len(sources.experiences) > 1
    if "direct" not in wanted and (names_nothing or names_several or settings.arms):
        wanted.insert(0, "direct")
    return wanted


def _wishes(settings: EvaluateSettings, sources: Sources) -> dict[str, Any]:
    """Returns the values that the settings ask for, in whichever strategies have these fields."""
    wishes = settings.reasoning.model_dump(exclude_none=True)
    if settings.ablation.no_synthesis:
        wishes["synthesis"] = None
    if settings.ablation.no_reflection:
        wishes["reflection"] = False
    elif sources.text:
        wishes["experience"] = sources.text
    return wishes
