"""What a method is given, and what it finds."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from pydantic import Field

from evaluate.data.sample import Sample, by_group
from evaluate.declining import Abstention
from evaluate.errors import CapReached
from evaluate.files import digest
from evaluate.models.protocol import Model
from optimize.learning.cross_fitting import CrossFitted, Fitted
from optimize.scoring import Evaluator
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Frozen, Plain, Prompt
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.empirical import FIRST_EXPERIENCE
from optimize.strategies.parts.lessons import Lesson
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
    rounds: int = Field(3, ge=0)
    lessons: tuple[Lesson, ...] = ()
    """The user's own."""
    seeds: int = Field(3, ge=1)
    seed: int = 0
    teaching: Teaching = Teaching()
    search: SearchLimits = SearchLimits()
    ablation: Ablation = Ablation()
    keep_style: bool = False
    """Whether answers keep the user's style and language: no frame asks for one word, and no rewrite stands alone."""
    abstention: Abstention | None = None
    """The terms on which to decline. The task is then one `with_abstention`."""
    second_model: bool = False
    """Whether another model may rewrite. The evaluator is then one `with_second_model`."""

    @property
    def reflects(self) -> bool:
        return bool(self.rounds) and not self.ablation.no_reflection

    def teacher(self, model: Model) -> Teacher:
        sees, summarises = not self.ablation.no_teacher_image, not self.ablation.no_summary
        return replace(self.teaching.teacher(model), sees=sees, summarises=summarises, keep_style=self.keep_style)

    def empirical(self, prompt: Prompt, experience: str = FIRST_EXPERIENCE) -> Empirical:
        strategy = Empirical(prompt=prompt, experience=experience)
        return strategy.model_copy(update={"synthesis": None}) if self.ablation.no_synthesis else strategy


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    likely_calls: float
    """For this stage and the rest of learning."""
    calls_per_answer: float
    """What the plain prompt has taken for a row."""


def first_part(rows: Sequence[Sample], most: int) -> list[Sample]:
    """About `most` rows, vague and clear in their shares. A rare kind gets more than its share."""
    totals = Counter(row.ambiguous for row in rows)
    room = {kind: max(math.ceil(most * total / len(rows)), most // 6) for kind, total in totals.items()}
    kept = []
    for row in rows:
        room[row.ambiguous] -= 1
        if room[row.ambiguous] >= 0:
            kept.append(row)
    return kept


@dataclass(frozen=True, slots=True)
class Problem:
    """All that a method may learn from and call. It holds no test rows."""

    params: Hyperparameters
    evaluator: Evaluator
    teacher: Model
    train: list[Sample]
    validation: list[Sample]
    calls_left: Callable[[], int]
    """How many more student calls learning may make."""
    unscored: Sequence[Sample] = ()
    """Rows of train and validation that the metric cannot score, for learning that needs no reference."""
    start: Plain | None = None
    """The strategy of the experience to continue from."""
    strategies: Mapping[str, Plain] = field(default_factory=dict)
    """The user's own, to compete with what is learned."""
    on_scored: Callable[[Leaderboard], None] | None = None
    on_stage: Callable[[Stage], None] | None = None

    def enter(self, stage: str, leaderboard: Leaderboard, likely_answers: float, rewrites: float = 0) -> None:
        """For the progress line. The rest of learning is likely to take so many plain answers, and so many rewrites."""
        steps = [len(outcome.steps) for outcome in leaderboard.outcomes[leaderboard.direct].values()]
        per_answer = statistics.fmean(steps) if steps else 1.0
        if self.on_stage:
            self.on_stage(Stage(stage, min(per_answer * likely_answers + rewrites, self.calls_left()), per_answer))

    def leaderboard(self, rows: Sequence[Sample], most: int | None = None) -> Leaderboard:
        """The rows go in whole groups and a seeded order, so that any first part of them is a fair sample.

        Of more than `most` rows, it takes such a part.
        """
        groups = sorted(by_group(rows).values(), key=lambda group: digest(["board", self.params.seed, group[0].group]))
        direct = Candidate("direct", "direct", Direct(prompt=self.params.prompt))
        ordered = [row for group in groups for row in group]
        leaderboard = Leaderboard(self.evaluator, first_part(ordered, most or len(rows)), direct, self.calls_left)
        leaderboard.on_scored = self.on_scored
        return leaderboard

    def has_no_answer(self, row: Sample) -> bool:
        """No wording helps such a question."""
        reference = self.evaluator.task.reference(row)
        return bool(reference) and (self.params.abstention or Abstention()).is_declining(reference)

    def framing(self, name: str, template: str) -> Candidate:
        return Candidate(name, "frame", Direct(prompt=self.params.prompt.model_copy(update={"template": template})))

    def frames(self) -> list[Candidate]:
        return [self.framing(f"frame {number}", frame) for number, frame in enumerate(self.params.frames, 1)]

    def own_candidates(self, prompt: Prompt) -> list[Candidate]:
        """The user's strategies in this frame. Their parts are fitted on the training rows, and cross-fitted."""
        rows = [row for row in (*self.train, *self.unscored) if row.split == "train" and not row.private]
        candidates = []
        for name, given in self.strategies.items():
            strategy = given.model_copy(update={"prompt": prompt})
            if isinstance(strategy, Composed):
                stand_in = CrossFitted.of(strategy, [Fitted.on(part, rows) for part in strategy.parts])
                candidates.append(Candidate(name, "learned", stand_in.strategy, stand_in=stand_in))
            else:
                candidates.append(Candidate(name, "learned", strategy))
        return candidates


@dataclass(frozen=True, slots=True)
class Findings:
    leaderboard: Leaderboard
    selected: Candidate
    reflections: list[Reflection]
    details: dict[str, Any] = field(default_factory=dict)
    """More for summary.json."""
    pasteable: Candidate | None = None
    """The best candidate that is one prompt, where that is not the frame."""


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
    pasteable: bool = False
    """Whether `Findings.pasteable` may have to be tested beside it."""


class Method(Protocol):
    """A way to learn. It sees no test row, and shows the teacher only training rows that are not private."""

    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        """For the plan, before any call is made."""

    def learn(self, problem: Problem) -> Findings:
        """Keeps within `problem.calls_left`, and returns the best so far when that runs out."""
