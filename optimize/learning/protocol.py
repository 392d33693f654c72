"""What a method is given, how many calls it may make, and what it finds."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic import Field

from evaluate.data.sample import SPLITS, Sample, by_group, target_rows
from evaluate.declining import Abstention
from evaluate.errors import CapReached, UserError
from evaluate.files import digest
from evaluate.models.protocol import Model
from evaluate.tasks.protocol import Task
from optimize.scoring import Evaluator
from optimize.selection.diagnosis import Tried
from optimize.selection.leaderboard import MIN_ROWS, Candidate, Leaderboard
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Frozen, Plain, Prompt
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.empirical import FIRST_EXPERIENCE
from optimize.strategies.parts.lessons import Lesson
from optimize.strategies.protocol import Strategy
from optimize.teacher.reflection import GUIDED_DRAFTS, Reflection, Teacher, UpToCap

_RARE_KIND = 6
"""However rare the vague or the clear rows are, they may fill one in so many places of a leaderboard."""
_LIKELY_TEST_CALLS = 3
"""A test row mostly takes so many answers, since the entries share calls."""


class Teaching(Frozen):
    form: Literal["auto", "free", "guided"] = "auto"
    attempts: int = Field(3, ge=1)
    max_tokens: int = Field(120, ge=20)
    """The length past which an experience is summarised."""

    def most_calls(self, rounds: int) -> int:
        """Each round has a reflection and a summary, each from as many drafts as either form takes."""
        drafts = 1 if self.form == "free" else GUIDED_DRAFTS
        return rounds * 2 * self.attempts * drafts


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
    """The user's own lessons."""
    rejected: tuple[Lesson, ...] = ()
    """The lessons that a person has rejected in an earlier experience."""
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
    has_fields: bool = False
    """Whether the references are objects."""

    @property
    def reflects(self) -> bool:
        return bool(self.rounds) and not self.ablation.no_reflection

    def teacher(self, model: Model) -> Teacher:
        info = model.info()
        form = self.teaching.form
        is_guided = form == "guided" or (form == "auto" and info.small and info.abilities.start)
        return Teacher(
            UpToCap(model),
            is_guided,
            attempts=self.teaching.attempts,
            max_tokens=self.teaching.max_tokens,
            sees=not self.ablation.no_teacher_image,
            summarises=not self.ablation.no_summary,
            keep_style=self.keep_style,
        )

    def empirical(self, prompt: Prompt, experience: str = FIRST_EXPERIENCE) -> Empirical:
        strategy = Empirical(prompt=prompt, experience=experience)
        return strategy.changed(synthesis=None) if self.ablation.no_synthesis else strategy


def first_part(rows: Sequence[Sample], most: int) -> list[Sample]:
    """Returns about `most` of the first rows, vague and clear in their shares. A rare kind gets more than its share."""
    totals = Counter(row.ambiguous for row in rows)
    room = {kind: max(math.ceil(most * total / len(rows)), most // _RARE_KIND) for kind, total in totals.items()}
    taken = []
    for row in rows:
        if room[row.ambiguous] > 0:
            room[row.ambiguous] -= 1
            taken.append(row)
    return taken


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
    """The user's own strategies, which compete with what is learned."""
    on_scored: Callable[[Leaderboard], None] | None = None
    on_stage: Callable[[str], None] = lambda stage: None
    known: frozenset[str] = frozenset()
    """The ids of the rows that `start` has learned from."""

    def leaderboard(self, rows: Sequence[Sample], most: int | None = None) -> Leaderboard:
        """Starts a leaderboard, with whole groups in a seeded order, so that any first part is a fair sample.

        Of more than `most` rows, it takes such a part.
        """
        groups = sorted(by_group(rows).values(), key=lambda group: digest(["board", self.params.seed, group[0].group]))
        direct = Candidate("direct", "direct", Direct(prompt=self.params.prompt))
        ordered = first_part([row for group in groups for row in group], most or len(rows))
        leaderboard = Leaderboard(self.evaluator, ordered, direct, self.calls_left)
        leaderboard.on_scored = self.on_scored
        return leaderboard

    def has_no_answer(self, row: Sample) -> bool:
        """Whether the reference says that there is no answer. No wording helps such a question."""
        reference = self.evaluator.task.reference(row)
        return bool(reference) and (self.params.abstention or Abstention()).is_declining(reference)

    def frames(self) -> list[Candidate]:
        prompts = (self.params.prompt.changed(template=frame) for frame in self.params.frames)
        return [Candidate(f"frame {number}", "frame", Direct(prompt=one)) for number, one in enumerate(prompts, 1)]

    def own_candidates(self, prompt: Prompt) -> list[Candidate]:
        """Returns the user's strategies in this frame, with their parts cross-fitted on the training rows."""
        rows = [row for row in (*self.train, *self.unscored) if row.split == "train" and not row.private]
        candidates = []
        for name, given in self.strategies.items():
            strategy = given.changed(prompt=prompt)
            if isinstance(strategy, Composed):
                strategy = strategy.changed(parts=tuple(part.cross_fit(rows) for part in strategy.parts))
            candidates.append(Candidate(name, "learned", strategy))
        return candidates


@dataclass(frozen=True, slots=True)
class Findings:
    leaderboard: Leaderboard
    selected: Candidate
    reflections: list[Reflection]
    details: dict[str, Any] = field(default_factory=dict)
    """Further entries for summary.json."""
    pasteable: Candidate | None = None
    """The best candidate that is one prompt, where that is not the frame."""
    prompted: Candidate | None = None
    """The best candidate without a classifier or a map, where a classifier is in the running."""
    doubtful: list[dict[str, Any]] = field(default_factory=list)
    """The references that the student is sure are wrong."""
    tried: Tried = field(default_factory=Tried)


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
    """The calls that the winner makes on each test row."""
    likely: int
    """How many student calls it mostly makes."""
    likely_teacher: int
    beside: int = 0
    """How many more prompts may have to be tested beside it: `Findings.pasteable` and `Findings.prompted`."""


class Method(Protocol):
    """A way to learn. It sees no test row, and shows the teacher only training rows that are not private."""

    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        """Counts its calls for the plan, before any call is made."""

    def learn(self, problem: Problem) -> Findings:
        """Keeps within `problem.calls_left`, and returns the best so far when that runs out."""


@dataclass(frozen=True, slots=True)
class Plan:
    splits: dict[str, list[Sample]]
    learning_calls: int
    test_calls: int
    """These are set aside first, so that no budget leaves a winner untested."""
    needs: Needs
    likely_calls: int
    """The student calls that learning and testing are likely to take."""
    is_capped: bool
    """Whether the user's budget has lowered `learning_calls`."""

    @property
    def student_calls(self) -> int:
        return self.learning_calls + self.test_calls


def make_plan(
    method: Method,
    params: Hyperparameters,
    task: Task,
    samples: Sequence[Sample],
    budget: int | None,
    rivals: Sequence[Strategy] = (),
    start: Strategy | None = None,
    labelling_calls: int = 0,
) -> Plan:
    """Plans the student's calls, and refuses a run that its rows or its budget cannot carry.

    `rivals` are the user's own strategies, and `start` is the incumbent. Labels are made before all else.
    """
    _check_rows(target_rows(samples), params.rounds)
    splits = {name: [sample for sample in samples if sample.split == name] for name in SPLITS}
    needs = method.needs(params, splits["train"], splits["validation"])
    plain = task.most_calls(1)
    incumbent = task.most_calls(start.max_calls) if start else 0

    prompts = 2 if params.frames else 1  # the user's own, and the best frame
    per_test_row = plain * (prompts + needs.beside) + _winners_calls(task, needs, rivals) + incumbent
    test_calls = per_test_row * len(splits["test"])

    for_the_frames = plain * (1 + len(params.frames)) * min(MIN_ROWS, len(splits["validation"]))
    least = test_calls + labelling_calls + for_the_frames
    if budget is not None and budget < least:
        raise UserError(
            f"budget.student_calls={budget} is too small: testing takes up to {test_calls} calls, and choosing a "
            f"frame {least - test_calls}. Give at least {least}, or lower data.limit."
        )

    per_learning_row = incumbent + sum(task.most_calls(rival.max_calls) for rival in rivals)
    learning_rows = len(splits["train"]) + len(splits["validation"])
    wanted = labelling_calls + plain * needs.student + per_learning_row * learning_rows
    learning_calls = min(wanted, budget - test_calls) if budget else wanted

    # Making the labels shares about half of its calls with the frames.
    likely_to_learn = min(learning_calls, labelling_calls // 2 + plain * needs.likely)
    likely_to_test = min(test_calls, _LIKELY_TEST_CALLS * plain * len(splits["test"]))
    return Plan(splits, learning_calls, test_calls, needs, likely_to_learn + likely_to_test, learning_calls < wanted)


def _winners_calls(task: Task, needs: Needs, rivals: Sequence[Strategy]) -> int:
    """Returns the most calls that the winner may make on a row, whether it is learned or the user's own."""
    learned = needs.per_request if task.asks_once else min(2, needs.per_request)
    return task.most_calls(max([learned, *(rival.max_calls for rival in rivals)]))


def _check_rows(targets: Sequence[Sample], rounds: int) -> None:
    for name in SPLITS:
        if not any(row.split == name for row in targets):
            raise UserError(
                f"The {name} split has no {'vague rows' if targets[0].ambiguous else 'rows'}. Learning needs them "
                "on at least 3 photos or groups, and a verdict on about 40. Add rows, raise data.limit, "
                "or use data.split=all."
            )
    available = sum(row.split == "train" and not row.private for row in targets)
    if rounds > available:
        raise UserError(
            f"rounds={rounds} needs as many training rows for the teacher, and there are {available}. "
            f"Add rows, or set rounds={max(1, available)}."
        )
