"""Candidates, their outcomes on held-out rows, and the gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evaluate.data.sample import Sample
from evaluate.renamed import released_names
from evaluate.results import Outcomes, check_failures, scored
from evaluate.statistics import ratio
from optimize.scoring import Evaluator
from optimize.strategies.direct import Plain
from optimize.strategies.protocol import Strategy
from optimize.teacher.reflection import Reflection

MIN_ROWS = 12
"""When the budget leaves fewer rows than this to compare on, a win would be luck."""


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    kind: Literal["direct", "frame", "learned", "incumbent"]
    strategy: Plain
    seed: int | None = None
    round: int | None = None
    reflection: Reflection | None = None
    stand_in: Strategy | None = None
    """Scored in its place, where the strategy itself has learned from the rows that it is scored on."""

    @property
    def scored(self) -> Any:
        return self.stand_in or self.strategy


@released_names(rank="net_score")
@dataclass(frozen=True, slots=True)
class Standing:
    rows: int
    target: float | None
    general: float | None
    net_score: float | None
    """The score on the target rows, less any loss on the general rows."""
    calls: float | None
    """For each target row."""
    note: str

    def scores(self) -> dict[str, float]:
        """As summary.json and MLflow name them."""
        values = {"rank": self.net_score} | {
            name: getattr(self, name) for name in ("target", "general", "calls", "rows")
        }
        return {name: value for name, value in values.items() if value is not None}


@released_names(bench="evaluator")
class Leaderboard:
    def __init__(
        self, evaluator: Evaluator, rows: Sequence[Sample], direct: Candidate, calls_left: Callable[[], int]
    ) -> None:
        """`rows` are all that a candidate may be scored on."""
        self.evaluator, self.rows, self.direct, self.calls_left = evaluator, list(rows), direct, calls_left
        self.framed = direct
        """The best frame so far."""
        self.incumbent: Candidate | None = None
        """The experience that the run continues from."""
        self.on_scored: Callable[[Leaderboard], None] | None = None
        self.outcomes: dict[Candidate, Outcomes] = {direct: {}}
        self.notes: dict[Candidate, str] = {}
        self.broken: set[Candidate] = set()
        self.spent: dict[Candidate, int] = {}
        """How many calls had been made when each candidate was last scored."""
        self._allowance = calls_left()
        self._any_ambiguous = any(row.ambiguous for row in rows)

    @property
    def candidates(self) -> list[Candidate]:
        return list(self.outcomes)

    def is_target(self, row: Sample) -> bool:
        return row.ambiguous or not self._any_ambiguous

    def add(self, candidates: Sequence[Candidate], note: str = "") -> None:
        """Lists them, whether or not they are scored. A candidate keeps its first note."""
        for candidate in candidates:
            self.outcomes.setdefault(candidate, {})
            if note:
                self.notes.setdefault(candidate, note)

    def score(self, candidates: Sequence[Candidate], rows: Sequence[Sample], kept: int = 0) -> list[Sample]:
        """Score the candidates on as many of the rows as leaves `kept` calls over. Returns those rows."""
        self.add(candidates)
        strategies = [candidate.scored for candidate in candidates]
        worst = self.evaluator.most_calls(strategies)
        done = 0
        # Most rows cost less than the worst case, since candidates share calls, so the count is taken anew.
        while strategies and (block := rows[done : done + max(0, self.calls_left() - kept) // worst]):
            for candidate, found in zip(candidates, self.evaluator.score(strategies, block), strict=True):
                self.outcomes[candidate] |= found
                self.spent[candidate] = self._allowance - self.calls_left()
            done += len(block)
            self._check(candidates)
            if self.on_scored:
                self.on_scored(self)
        return list(rows[:done])

    def _check(self, candidates: Sequence[Candidate]) -> None:
        """An outage, or a failure of the user's own prompt, stops the run. A candidate's own failures drop it."""
        share = self.evaluator.max_failed_share
        for candidate in candidates:
            outcomes = self.outcomes[candidate]
            failures = [outcome.failure for outcome in outcomes.values() if outcome.failure]
            check_failures([f for f in failures if candidate is self.direct or f.retryable], len(outcomes), share)
            if len(failures) > share * len(outcomes):
                self.broken.add(candidate)
                self.notes[candidate] = f"dropped: {len(failures)} rows failed ({failures[0].message})"

    def mean(self, candidate: Candidate, rows: Sequence[Sample]) -> float | None:
        outcomes = self.outcomes[candidate]
        measures = [outcomes[row.id].measures[self.evaluator.task.metric] for row in scored(rows, outcomes)]
        return ratio(measures) if measures else None

    def standing(self, candidate: Candidate, rows: Sequence[Sample] | None = None) -> Standing:
        """A frame's loss is against direct. A learned candidate may not give back what the frame won, either."""
        outcomes = self.outcomes[candidate]
        rows = scored(self.rows if rows is None else rows, outcomes)
        targets, general = [r for r in rows if self.is_target(r)], [r for r in rows if not self.is_target(r)]
        loss = 0.0
        for other in (self.direct, self.framed) if candidate.kind == "learned" else (self.direct,):
            shared = scored(general, self.outcomes[other])
            loss = max(loss, (self.mean(other, shared) or 0) - (self.mean(candidate, shared) or 0))
        target = self.mean(candidate, targets)
        net_score = None if target is None else round(target - loss, 9)
        calls = sum(len(outcomes[row.id].steps) for row in targets) / len(targets) if targets else None
        return Standing(
            len(rows), target, self.mean(candidate, general), net_score, calls, self.notes.get(candidate, "")
        )

    def ordered(self, candidates: Sequence[Candidate], per_call: float = 0.0) -> list[Candidate]:
        """By net score on the rows that all were scored on, less `per_call` for each call. Ties keep their order.

        Those that were dropped for failures or never scored are left out, unless that is all of them.
        """
        sound = [c for c in candidates if c not in self.broken and self.outcomes[c]] or list(candidates[:1])
        shared = scored(self.rows, *(self.outcomes[candidate] for candidate in sound))

        def merit(candidate: Candidate) -> float:
            standing = self.standing(candidate, shared)
            return -1.0 if standing.net_score is None else standing.net_score - per_call * (standing.calls or 0)

        return sorted(sound, key=merit, reverse=True)

    def best(self, candidates: Sequence[Candidate], per_call: float = 0.0) -> Candidate:
        return self.ordered(candidates, per_call)[0]

    def gate(self, learned: Sequence[Candidate], per_call: float = 0.0) -> Candidate:
        """A learned candidate must rank above `framed`, which ranked above direct to become that."""
        holders = [self.incumbent, self.framed] if self.incumbent else [self.framed]
        return self.best([*holders, *learned], per_call)
