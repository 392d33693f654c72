"""What `evaluate` is to score: strategies, an experience, adapters, and the rows that none of them has seen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from evaluate.data.sample import Sample
from evaluate.data.tables import read_text
from evaluate.errors import UserError
from evaluate.tasks.protocol import Task
from optimize.baselines.adapter import AdapterCard
from optimize.experience import Experience
from optimize.learning.arms import Arm
from optimize.strategies.direct import Direct
from optimize.strategies.empirical import advice_in
from optimize.strategies.protocol import Strategy
from pipelines.config.compose import Config, build, listed
from pipelines.config.settings import ScoringSettings, Section

log = logging.getLogger("pipelines")


class ReasoningLimits(Section):
    budget: int | None = Field(ge=1)
    max_tokens: int | None = Field(ge=1)


class EvaluateSettings(ScoringSettings):
    strategies: list[str]
    experience: Path | None
    adapter: str | list[str] | None
    predictions: Path | None
    keep_seen: bool
    reasoning: ReasoningLimits
    arms: dict[str, Arm]
    disambiguator: dict[str, Any] | None = None
    decider: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Sources:
    """The files that the user named."""

    experience: Experience | None
    text: str | None
    """For the empirical strategies: the user's own, or that of the experience."""
    adapters: dict[str, tuple[Path, AdapterCard]]

    @classmethod
    def read(cls, settings: EvaluateSettings) -> "Sources":
        experience = text = None
        if (file := settings.experience) and (file.is_dir() or file.suffix == ".json"):
            experience = Experience.load(file)
            text = advice_in(experience.strategy) or None
        elif file and not (text := read_text(file).strip()):
            raise UserError(f"{file} is empty. Write in it what the student should do with an instruction.")
        cards = [AdapterCard.find(Path(folder)) for folder in listed(settings.adapter)]
        names = [f"adapter, {card.augmentation}" for _, card in cards]
        if len(set(names)) < len(names):
            names = [f"adapter {number}" for number in range(1, len(cards) + 1)]
        return cls(experience, text, dict(zip(["adapter"] if len(cards) == 1 else names, cards, strict=True)))

    def unseen(self, samples: Sequence[Sample]) -> list[Sample]:
        seen = set(self.experience.source.learned_from if self.experience else ())
        seen = seen.union(*(card.learned_from for _, card in self.adapters.values()))
        rows = [sample for sample in samples if not any(image.digest in seen for image in sample.images)]
        if not rows:
            raise UserError("All of these images were learned from. Use data.split=test, or keep_seen=true.")
        if len(rows) < len(samples):
            log.info("%d rows are left out, since their images were learned from.", len(samples) - len(rows))
        return rows


def strategies_of(config: Config, settings: EvaluateSettings, task: Task, sources: Sources) -> dict[str, Strategy]:
    """By the name of their entry. Where several are compared, direct is among them."""
    names = list(dict.fromkeys(settings.strategies))
    if sources.text and not sources.experience and not any(name.startswith("empirical") for name in names):
        names.append("empirical")
    nothing = not (names or sources.experience or sources.adapters or settings.predictions)
    if "direct" not in names and (nothing or settings.arms or len(names) > 1):
        names.insert(0, "direct")
    prompt, ablation = settings.prompt.read(task), settings.ablation
    wishes = settings.reasoning.model_dump(exclude_none=True) | ({"experience": sources.text} if sources.text else {})
    wishes |= {"synthesis": None} if ablation.no_synthesis else {}
    wishes |= {"reflection": False} if ablation.no_reflection else {}
    if ablation.no_reflection:
        wishes.pop("experience", None)
    strategies = {}
    for name in names:
        strategy = build(name, config.option("strategy", name), prompt=prompt)
        if isinstance(strategy, BaseModel):
            strategy = strategy.model_copy(update={k: v for k, v in wishes.items() if k in type(strategy).model_fields})
        strategies[name] = strategy
    if experience := sources.experience:
        if experience.task != task.name:
            raise UserError(f"{settings.experience} was learned for another task. Add task={experience.task}.")
        if not sources.text and any(name.startswith("empirical") for name in names):
            log.info("%s holds no teacher's advice, so empirical uses the starting experience.", settings.experience)
        strategies["experience"] = experience.strategy
    return strategies | {name: Direct(prompt=card.prompt or prompt) for name, (_, card) in sources.adapters.items()}
