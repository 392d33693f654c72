"""Scores candidates on the same growing set of rows, until more cannot change the choice, and gates the winner."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Literal

import numpy as np

from evaluate.data.sample import Sample
from evaluate.results import Outcomes, check_failures, compare, scored
from evaluate.statistics import noise_between_equals, ratio
from optimize.scoring import Evaluator
from optimize.selection.failures import own_failures_as_wrong, too_many
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Plain
from optimize.teacher.reflection import Reflection

MIN_ROWS = 12
"""When the budget leaves fewer rows than this to compare on, a win would be luck."""
PER_CALL = 0.005
"""What one more call for each request must gain. It settles near-ties in favour of the cheaper candidate."""
_GENERAL_CREDIT = 0.5
"""What a frame's gain on the general rows counts for, beside one on the target rows. A loss there counts in full."""
_ON_THE_FRAME = ("lessons", "learned")
"""The kinds of candidate that are built on the best frame."""

# The gate.
_BY_LUCK = 0.15
"""How often the gate may pass one given candidate that is no better than its rival."""
_BEST_BY_LUCK = 0.3
"""The same for the best of many, were they independent. They share their calls, so it happens far less often."""
_EXPECTED_BY_LUCK = 0.35
"""This takes the place of both, where a gain is expected before any row is scored."""

# The races.
FIRST_ROWS = 24
"""The rows of a first lap. Each later lap doubles the rows so far, up to `_LONGEST_LAP`."""
_LONGEST_LAP = 96
_DROPPED_BY_LUCK = 0.1
"""How often a lap may drop a candidate that is better than all the others."""
_NEGLIGIBLE = 0.01
"""A candidate that could end ahead, but by no more than this, is not worth its calls."""
_WORTH_TELLING = 0.5
"""Nor is one whose lead would be under so many standard deviations, which all the rows could not tell from luck."""
_BEYOND_DOUBT = 2.0
"""The standard deviations, beyond those that the gate asks for, at which a lead needs no more rows."""


@dataclass(frozen=True, slots=True)
class Margin:
    """The lead of one candidate over another."""

    value: float
    noise: float
    """The standard deviation that it would have between two equal candidates which disagree as often as these."""

    def exceeds(self, deviations: float) -> bool:
        return self.value > deviations * self.noise + 1e-9

    def at_best(self, deviations: float, seen: float) -> "Margin":
        """Returns the margin on all the rows, given that much luck on the rest. `seen` is the share so far."""
        return Margin(self.value + deviations * self.noise * math.sqrt(1 - seen), self.noise * math.sqrt(seen))


@functools.cache
def dunnett_quantile(count: int, chance: float) -> float:
    """Returns the lead that the best of `count` equal candidates has over one more of them, with that chance.

    It is in standard deviations. The leads share their rival, so they are correlated by a half.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr

    rival, weights = np.polynomial.hermite_e.hermegauss(40)

    def too_often(lead: float) -> float:
        none_leads = float(weights @ ndtr(rival + math.sqrt(2) * lead) ** count / weights.sum())
        return 1 - none_leads - chance

    return float(brentq(too_often, -6, 10))


@dataclass(frozen=True, slots=True)
class Standing:
    """A candidate's scores on some rows. A score is None where none of its kind of row was scored."""

    rows: int
    target: float | None
    general: float | None
    loss: float
    """What it loses on the general rows."""
    calls: float
    """The calls that it makes for each target row."""

    @property
    def rank(self) -> float:
        """Its score on the target rows, less its loss on the general rows."""
        return -math.inf if self.target is None else round(self.target - self.loss, 9)

    def as_json(self) -> dict[str, float]:
        figures = {}
        if self.target is not None:
            figures = {"rank": self.rank, "target": self.target, "calls": self.calls}
        if self.general is not None:
            figures["general"] = self.general
        return figures | {"rows": self.rows}


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    kind: Literal["direct", "frame", "lessons", "learned", "incumbent"]
    scored: Plain
    """The strategy as it is scored. Its parts may be cross-fitted, since they have learned from the same rows."""
    seed: int | None = None
    round: int | None = None
    reflection: Reflection | None = None

    @functools.cached_property
    def strategy(self) -> Plain:
        """The strategy as it is frozen, without the versions for each fold."""
        if not isinstance(self.scored, Composed):
            return self.scored
        return self.scored.changed(parts=tuple(part.with_versions({}) for part in self.scored.parts))


class Leaderboard:
    def __init__(
        self, evaluator: Evaluator, rows: Sequence[Sample], direct: Candidate, calls_left: Callable[[], int]
    ) -> None:
        """`rows` are all that a candidate may be scored on."""
        self.evaluator = evaluator
        self.rows = list(rows)
        self.direct = direct
        self.calls_left = calls_left
        self.framed = direct
        """The best frame so far."""
        self.taught: Candidate | None = None
        """The frame with the lessons, each of which has passed a test of its own."""
        self.incumbent: Candidate | None = None
        """The experience that the run continues from."""
        self.expects_a_gain = False
        """Whether the learned candidates are of a kind that tends to beat the frame on such rows."""
        self.on_scored: Callable[[Leaderboard], None] | None = None
        self.outcomes: dict[Candidate, Outcomes] = {direct: {}}
        self.notes: dict[Candidate, str] = {}
        self.broken: set[Candidate] = set()
        self.spent: dict[Candidate, int] = {}
        """How many calls had been made when each candidate was last scored."""
        self.ran_short = False
        """Whether some rows went unscored for want of calls."""
        self._allowance = calls_left()
        self._any_ambiguous = any(row.ambiguous for row in rows)

    @property
    def candidates(self) -> list[Candidate]:
        return list(self.outcomes)

    @property
    def base(self) -> Candidate:
        """What a learned candidate builds on, and has to beat."""
        return self.taught or self.framed

    def is_target(self, row: Sample) -> bool:
        return row.ambiguous or not self._any_ambiguous

    def add(self, candidates: Sequence[Candidate], note: str = "") -> None:
        """Lists the candidates, whether or not they are scored. A candidate keeps its first note."""
        for candidate in candidates:
            self.outcomes.setdefault(candidate, {})
            if note:
                self.notes.setdefault(candidate, note)

    def score(self, candidates: Sequence[Candidate], rows: Sequence[Sample], kept: int = 0) -> list[Sample]:
        """Scores the candidates on as many of the rows as leaves `kept` calls over. Returns those rows."""
        if not candidates:
            return []
        self.add(candidates)
        strategies = [candidate.scored for candidate in candidates]
        worst = self.evaluator.most_calls(strategies)
        done = 0
        while True:
            # Most rows cost less than the worst case, since candidates share calls, so the count is taken anew.
            affordable = max(0, self.calls_left() - kept) // worst
            block = rows[done : done + affordable]
            if not block:
                break
            for candidate, found in zip(candidates, self.evaluator.score(strategies, block), strict=True):
                self.outcomes[candidate] |= found
                self.spent[candidate] = self._allowance - self.calls_left()
            done += len(block)
            self._check(candidates)
            if self.on_scored:
                self.on_scored(self)
        self.ran_short |= done < len(rows)
        return list(rows[:done])

    def _check(self, candidates: Sequence[Candidate]) -> None:
        """An outage, or a failure of the user's own prompt, stops the run. A candidate's own failures drop it."""
        share = self.evaluator.max_failed_share
        for candidate in candidates:
            outcomes = self.outcomes[candidate]
            failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
            fatal = {name: one for name, one in failures.items() if candidate is self.direct or one.retryable}
            if too_many(fatal, len(outcomes), self.rows, share):
                check_failures(list(fatal.values()), len(outcomes), share)
            own = own_failures_as_wrong(outcomes, self.outcomes.values())
            if too_many(own, len(outcomes), self.rows, share):
                first = failures[next(iter(own))]
                self.broken.add(candidate)
                self.notes[candidate] = f"dropped: {len(own)} rows failed ({first.message})"

    def _charged(self, candidate: Candidate) -> Outcomes:
        """Returns its outcomes, with its own failures as wrong. A row that fails for all stays without a score."""
        return self.outcomes[candidate] | own_failures_as_wrong(self.outcomes[candidate], self.outcomes.values())

    def mean(self, candidate: Candidate, rows: Sequence[Sample]) -> float | None:
        outcomes = self._charged(candidate)
        measures = [outcomes[row.id].measures[self.evaluator.task.metric] for row in scored(rows, outcomes)]
        return ratio(measures) if measures else None

    def _gain(self, candidate: Candidate, other: Candidate, rows: Sequence[Sample]) -> float:
        shared = scored(rows, self._charged(candidate), self._charged(other))
        return (self.mean(candidate, shared) or 0) - (self.mean(other, shared) or 0)

    def _targets(self, rows: Sequence[Sample]) -> list[Sample]:
        return [row for row in rows if self.is_target(row)]

    def _general(self, rows: Sequence[Sample]) -> list[Sample]:
        return [row for row in rows if not self.is_target(row)]

    def standing(self, candidate: Candidate, rows: Sequence[Sample] | None = None) -> dict[str, float]:
        """Returns the candidate's `Standing`, as summary.json and MLflow name its figures."""
        return self._standing(candidate, self.rows if rows is None else rows).as_json()

    def _standing(self, candidate: Candidate, rows: Sequence[Sample]) -> Standing:
        outcomes = self._charged(candidate)
        rows = scored(rows, outcomes)
        targets = self._targets(rows)
        general = self._general(rows)
        # A frame's loss is against direct. What is built on the frame may not give back what the frame won, either.
        holders = [self.direct, self.framed] if candidate.kind in _ON_THE_FRAME else [self.direct]
        losses = [self._gain(holder, candidate, general) for holder in holders]
        return Standing(
            rows=len(rows),
            target=self.mean(candidate, targets),
            general=self.mean(candidate, general),
            loss=max(0.0, *losses),
            calls=fmean(len(outcomes[row.id].steps) for row in targets) if targets else 0.0,
        )

    def _merit(self, candidate: Candidate, rows: Sequence[Sample], per_call: float) -> float:
        """Returns its rank, with credit for what its frame gains on the general rows, less the price of its calls."""
        standing = self._standing(candidate, rows)
        frame = self.framed if candidate.kind in _ON_THE_FRAME else candidate
        general_gain = max(0.0, self._gain(frame, self.direct, self._general(rows)))
        return standing.rank + _GENERAL_CREDIT * general_gain - per_call * standing.calls

    def margin(self, one: Candidate, other: Candidate, rows: Sequence[Sample], per_call: float = 0.0) -> Margin:
        """Returns by how much `one` leads `other`, on those of the rows that both were scored on."""
        ours = self._charged(one)
        theirs = self._charged(other)
        shared = scored(rows, ours, theirs)
        targets = self._targets(shared)
        if not targets:
            return Margin(0.0, 0.0)
        metric = self.evaluator.task.metric
        leads = [compare(ours, theirs, targets, metric)]
        if one.kind not in _ON_THE_FRAME:  # luck on the general rows can lift only a frame
            leads.append(compare(ours, theirs, self._general(shared), metric))
        noises = [noise_between_equals(lead) for lead in leads if lead]
        return Margin(self._merit(one, shared, per_call) - self._merit(other, shared, per_call), math.hypot(*noises))

    def ordered(self, candidates: Sequence[Candidate], per_call: float = 0.0) -> list[Candidate]:
        """Sorts the candidates, best first, on the rows that all were scored on, less `per_call` for each call.

        Ties keep their order. Those that were dropped for failures or never scored are left out. If that is all of
        them, the first stays.
        """
        sound = [one for one in candidates if one not in self.broken and self.outcomes[one]]
        if not sound:
            return list(candidates[:1])
        shared = scored(self.rows, *map(self._charged, sound))
        return sorted(sound, key=lambda candidate: self._merit(candidate, shared, per_call), reverse=True)

    def best(self, candidates: Sequence[Candidate], per_call: float = 0.0) -> Candidate:
        return self.ordered(candidates, per_call)[0]

    def gate(self, learned: Sequence[Candidate], per_call: float = 0.0) -> Candidate:
        """Returns the candidate to freeze. To be that, a learned one must lead `base` and any incumbent beyond luck.

        The more learned candidates were tried, the luckier the best of them is, and the larger a lead it needs.
        """
        holders = [self.base]
        fallback = self.base
        if incumbent := self._sound_incumbent():
            holders.append(incumbent)
            if self._stays(incumbent, per_call):
                fallback = incumbent
        for candidate in self.ordered([fallback, *learned], per_call):
            if candidate is fallback:
                break
            if all(self.margin(candidate, one, self.rows, per_call).exceeds(self.lead_to_pass()) for one in holders):
                return candidate
            self.add([candidate], "ahead, but by no more than chance would give")
        return fallback

    def _sound_incumbent(self) -> Candidate | None:
        """Returns the incumbent, unless it was dropped for failures or scored on too few rows."""
        if not self.incumbent or self.incumbent in self.broken:
            return None
        rows = len(self.outcomes.get(self.incumbent, ()))
        return self.incumbent if rows >= min(MIN_ROWS, len(self.rows)) else None

    def _stays(self, incumbent: Candidate, per_call: float) -> bool:
        """Whether the incumbent is frozen rather than `base`, if no learned candidate passes."""
        # Lessons differ from the incumbent's only on evidence or by the user's wish, so they win a tie.
        if self.taught and not self.leads_beyond_luck(incumbent, self.taught, per_call):
            return False
        return not self.leads_beyond_luck(self.base, incumbent, per_call)

    def leads_beyond_luck(self, one: Candidate, holder: Candidate, per_call: float = 0.0) -> bool:
        return self.margin(one, holder, self.rows, per_call).exceeds(dunnett_quantile(1, _BY_LUCK))

    def lead_to_pass(self) -> float:
        """Returns the standard deviations by which a learned candidate must lead, after so many have been tried."""
        if self.expects_a_gain and not self.incumbent:
            return dunnett_quantile(1, _EXPECTED_BY_LUCK)
        tried = sum(one.kind == "learned" and bool(outcomes) for one, outcomes in self.outcomes.items())
        return max(dunnett_quantile(1, _BY_LUCK), dunnett_quantile(max(1, tried), _BEST_BY_LUCK))


def laps(
    leaderboard: Leaderboard,
    alive: list[Candidate],
    rows: Sequence[Sample],
    survivors: Callable[[list[Candidate], Sequence[Sample]], list[Candidate]],
    is_settled: Callable[[list[Candidate], Sequence[Sample]], bool] = lambda alive, so_far: len(alive) == 1,
    first: int = FIRST_ROWS,
    share: float = 1,
) -> tuple[list[Candidate], int]:
    """Runs a race in growing laps, until it is settled or that share of the calls is spent.

    It returns the candidates that are left, and how many rows they were scored on. `survivors` and `is_settled` are
    given the candidates that are left, and all the rows so far.
    """
    kept = int(leaderboard.calls_left() * (1 - share))
    done = 0
    while done < len(rows) and alive and not is_settled(alive, rows[:done]):
        length = min(_LONGEST_LAP, max(first, done))
        lap = rows[done : done + length]
        afforded = leaderboard.score(alive, lap, kept)
        done += len(afforded)
        if len(afforded) < len(lap):
            break
        going_on = survivors(alive, rows[:done])
        leaderboard.add([one for one in alive if one not in going_on], f"dropped after {done} rows")
        alive = going_on
    return alive, done


def _near_the_leader(
    leaderboard: Leaderboard, alive: list[Candidate], so_far: Sequence[Sample], rows: int, per_call: float = 0.0
) -> list[Candidate]:
    """Returns the leader, and those that the rest of so many rows could still put ahead of it."""
    if len(so_far) == rows:
        return alive
    leader, *others = leaderboard.ordered(alive, per_call)
    luck = dunnett_quantile(max(1, len(others)), _DROPPED_BY_LUCK)
    least = _WORTH_TELLING if len(so_far) > FIRST_ROWS else 0  # one lap is too few to know the noise
    near = [leader]
    for one in others:
        lead = leaderboard.margin(one, leader, so_far, per_call).at_best(luck, seen=len(so_far) / rows)
        if lead.value > _NEGLIGIBLE and lead.exceeds(least):
            near.append(one)
    return near


def race(leaderboard: Leaderboard, candidates: Sequence[Candidate], rows: Sequence[Sample], share: float) -> Candidate:
    """Returns the winner of a race that spends at most that share of the calls left."""
    survivors = partial(_near_the_leader, leaderboard, rows=len(rows))
    alive, done = laps(leaderboard, list(candidates), rows, survivors, share=share)
    return leaderboard.best(alive) if done else alive[0]


def final(
    leaderboard: Leaderboard, finalists: Sequence[Candidate], rows: Sequence[Sample], per_call: float
) -> tuple[list[Candidate], int]:
    """Returns the finalists that go to the gate, and how many of the rows they were scored on.

    The frame has been scored on all the rows. A finalist leaves when the remaining rows could take it neither through
    the gate nor past the leader. The race ends early when one is left whose lead over the frame and any incumbent is
    beyond doubt, if that saves a whole lap.
    """
    luck = dunnett_quantile(1, _DROPPED_BY_LUCK)
    holders = [one for one in (leaderboard.base, leaderboard.incumbent) if one]

    def may_pass(one: Candidate, so_far: Sequence[Sample]) -> bool:
        margin = leaderboard.margin(one, leaderboard.base, so_far, per_call)
        return margin.at_best(luck, len(so_far) / len(rows)).exceeds(leaderboard.lead_to_pass())

    def hopeful(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        if len(so_far) < len(rows):
            alive = [one for one in alive if one not in leaderboard.broken and may_pass(one, so_far)]
        if not alive:
            return []
        return _near_the_leader(leaderboard, alive, so_far, len(rows), per_call)

    def is_settled(alive: list[Candidate], so_far: Sequence[Sample]) -> bool:
        if len(alive) > 1 or min(len(so_far), len(rows) - len(so_far)) < _LONGEST_LAP:
            return False
        needed = leaderboard.lead_to_pass() + _BEYOND_DOUBT
        return all(leaderboard.margin(alive[0], holder, so_far, per_call).exceeds(needed) for holder in holders)

    return laps(leaderboard, list(finalists), rows, hopeful, is_settled, first=2 * FIRST_ROWS)
