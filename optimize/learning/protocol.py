"""What a method is given, and what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from pydantic import Field

from evaluate.data.sample import Sample, by_group
from evaluate.errors import CapReached
from evaluate.files import digest
from evaluate.models.protocol import Model
from evaluate.renamed import released_names
from optimize.scoring import Evaluator
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.direct import Direct, Frozen, Prompt
from optimize.strategies.empirical import FIRST_EXPERIENCE, Empirical
from optimize.teacher.guided import GuidedForm
from optimize.teacher.reflection import FreeForm, Reflection, Teacher, UpToCap


class Teaching(Frozen):
    form: Literal["auto", "free", "guided"] = "auto"
    attempts: int = Field(3, ge=1)
    max_tokens: int = Field(120, ge=20)
    """The length past which an experience is summarised."""

    def teacher(self, model: Model) -> Teacher:
        info = model.info()
        guided = self.form == "guided" or (self.form == "auto" and info.small and info.abilities.start)
        return Teacher(UpToCap(model), GuidedForm() if guided else FreeForm(), self.attempts, self.max_tokens)

    def most_calls(self, rounds: int) -> int:
        """A reflection and a summary in each round, from as many drafts as either form takes."""
        return rounds * 2 * self.attempts * (1 if self.form == "free" else GuidedForm.drafts)


class Ablation(Frozen):
    """The paper's ablations (Tables 5, I and J)."""

    no_synthesis: bool = False
    no_reflection: bool = False
    one_sample: bool = False
    no_teacher_image: bool = False
    no_summary: bool = False


class SearchLimits(Frozen):
    portable: bool = False
    max_calls_per_request: int | None = Field(None, ge=1)


class Hyperparameters(Frozen):
    """The settings of a run."""

    prompt: Prompt
    frames: tuple[str, ...] = ()
    """Answer frames to try besides the user's own. Without any, its answer style is kept."""
    rounds: int = Field(3, ge=1)
    seeds: int = Field(3, ge=1)
    seed: int = 0
    teaching: Teaching = Teaching()
    search: SearchLimits = SearchLimits()
    ablation: Ablation = Ablation()

    def teacher(self, model: Model) -> Teacher:
        sees, summarises = not self.ablation.no_teacher_image, not self.ablation.no_summary
        return replace(self.teaching.teacher(model), sees=sees, summarises=summarises)

    def empirical(self, prompt: Prompt, experience: str = FIRST_EXPERIENCE) -> Empirical:
        strategy = Empirical(prompt=prompt, experience=experience)
        return strategy.model_copy(update={"synthesis": None}) if self.ablation.no_synthesis else strategy


@released_names(recipe="params", bench="evaluator", board="leaderboard")
@dataclass(frozen=True, slots=True)
class Problem:
    """It holds no test rows."""

    params: Hyperparameters
    evaluator: Evaluator
    teacher: Model
    train: list[Sample]
    validation: list[Sample]
    calls_left: Callable[[], int]
    """How many more student calls learning may make."""

    def leaderboard(self, rows: Sequence[Sample]) -> Leaderboard:
        """The rows go in whole groups and a seeded order, so that any first part of them is a fair sample."""
        groups = sorted(by_group(rows).values(), key=lambda group: digest(["board", self.params.seed, group[0].group]))
        direct = Candidate("direct", "direct", Direct(prompt=self.params.prompt))
        return Leaderboard(self.evaluator, [row for group in groups for row in group], direct, self.calls_left)

    def framing(self, name: str, template: str) -> Candidate:
        return Candidate(name, "frame", Direct(prompt=self.params.prompt.model_copy(update={"template": template})))

    def frames(self) -> list[Candidate]:
        return [self.framing(f"frame {number}", frame) for number, frame in enumerate(self.params.frames, 1)]


@released_names(board="leaderboard")
@dataclass(frozen=True, slots=True)
class Findings:
    leaderboard: Leaderboard
    selected: Candidate
    reflections: list[Reflection]
    details: dict[str, Any] = field(default_factory=dict)
    """More for summary.json."""


def until_capped(learn: Callable[[], object]) -> dict[str, str]:
    """Runs `learn`. `calls_left` is only an estimate under a cap on tokens or money, so it may meet one."""
    try:
        learn()
    except CapReached as error:
        return {"stopped": str(error)}
    return {}


@dataclass(frozen=True, slots=True)
class Needs:
    """The most calls that a method makes, were each row one question."""

    student: int
    teacher: int
    per_request: int
    """By the winner, on each test row."""


class Method(Protocol):
    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs: ...

    def learn(self, problem: Problem) -> Findings:
        """Keeps within `problem.calls_left`, and returns the best so far when that runs out."""
