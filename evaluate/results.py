"""What happened on each row, the scores that follow from it, and how entries compare."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from evaluate.data.sample import Sample
from evaluate.errors import CapReached, UserError
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.models.protocol import Failure, Request, Tariff, Usage
from evaluate.statistics import Estimate, agreement_of, difference, estimate, holm, ratio
from evaluate.tasks.protocol import FIELD, Helpers, Measure, Task
from evaluate.tasks.rescoring import ANSWERED, credit_of

Status = Literal["answered", "declined", "empty", "cut off"]
_COSTS = ("calls", "tokens", "seconds")
_MOST_ROWS = 200
RIGHT = 0.5
"""From this score on, a row counts as answered rightly."""
_BY_LABEL = ("accuracy", "token_f1")
_STEP_KEYS = ("name", "text", "cut_off", "logprob", "role")


@dataclass(frozen=True, slots=True)
class Step:
    """One call to a model."""

    name: str
    text: str
    cut_off: bool = False
    logprob: float | None = None
    usage: Usage = field(default_factory=Usage)
    role: str = "student"
    """Of the model that took the call."""
    request: Request | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Decision:
    """An answer, or the reason that there is none."""

    text: str
    status: Status = "answered"
    probability: float | None = None
    """Of the text, where the model gives log-probabilities."""
    confidence: float | None = None
    """The calibrated chance that the student's answer is right, from an experience that has learned to decline."""
    guess: str = ""
    """Where the status is "declined", the text is the user's reply, and this is the answer that was held back."""
    by_field: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a text in JSON, the probability of each field's value by itself."""


def status_of(prediction: Any, steps: Sequence[Step], decision: Decision | None) -> Status:
    """A strategy that returns plain text records no decision, so its last step has to tell."""
    if decision and decision.text == prediction:
        return decision.status
    if prediction != "":
        return "answered"
    return "cut off" if steps and steps[-1].cut_off else "empty"


@dataclass(frozen=True, slots=True)
class Outcome:
    """A row whose call failed has a `failure` and no measures. It is counted, and left out of every score."""

    prediction: Any = None
    measures: Mapping[str, Measure] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    failure: Failure | None = None
    unparsed: bool = False
    """Whether a reply on the way lacked what it was asked for."""
    decision: Decision | None = None
    lessons: tuple[str, ...] = ()
    """The ids of those that applied."""
    by_rule: tuple[str, ...] = ()
    """The rewrites that took no call."""

    @property
    def cut_off(self) -> bool:
        return status_of(self.prediction, self.steps, self.decision) == "cut off"

    def score(self, metric: str) -> float | None:
        return ratio([self.measures[metric]]) if self.measures else None

    @property
    def field_scores(self) -> dict[str, float]:
        """By name, for a row whose reference is an object."""
        return {name.removeprefix(FIELD): one.value for name, one in self.measures.items() if name.startswith(FIELD)}

    @property
    def rewrite(self) -> str:
        by_call = [step.text for step in self.steps if step.name == "rewrite"]
        return "\n".join(dict.fromkeys([*self.by_rule, *by_call]))


Outcomes = dict[str, Outcome]
"""By row id."""


async def measured(task: Task, sample: Sample, prediction: Any, helpers: Helpers) -> Outcome:
    """A row that cannot be scored, for want of a reference, keeps its prediction and has no measures."""
    try:
        measures = await task.measure(sample, prediction, helpers) if task.can_score(sample) else {}
    except CallFailed as error:
        return Outcome(prediction, failure=error.failure)
    return Outcome(prediction, measures, unparsed=bool(prediction) and not task.can_read(prediction))


def check_failures(failures: Sequence[Failure], rows: int, max_share: float) -> None:
    if len(failures) > max_share * rows:
        kind, count = Counter(failure.kind for failure in failures).most_common(1)[0]
        example = next(failure.message for failure in failures if failure.kind == kind)
        raise UserError(
            f"{len(failures)} of {rows} rows failed, more than max_failed_share={max_share:g} allows; {count} as "
            f"{kind}: {example}. Put that right and run the same command again. The replies so far are kept."
        )


def scored(samples: Sequence[Sample], *all_outcomes: Outcomes) -> list[Sample]:
    """The rows that have a score in all of the outcomes."""
    return [s for s in samples if all(s.id in outcomes and outcomes[s.id].measures for outcomes in all_outcomes)]


def compare(first: Outcomes, second: Outcomes, samples: Sequence[Sample], metric: str) -> Estimate | None:
    """The paired difference, or None without rows."""
    if not (rows := scored(samples, first, second)):
        return None
    ours, theirs = ([outcomes[row.id].measures[metric] for row in rows] for outcomes in (first, second))
    return difference(ours, theirs, [row.group for row in rows])


def kinds(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """The ambiguous rows and the general ones. A kind without rows is left out."""
    both = {"ambiguous": [s for s in samples if s.ambiguous], "general": [s for s in samples if not s.ambiguous]}
    return {name: rows for name, rows in both.items() if rows}


def rows_by_field(outcomes: Outcomes, samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """For each field, the rows that have a score in it."""
    found: dict[str, list[Sample]] = {}
    for row in scored(samples, outcomes):
        for name in outcomes[row.id].field_scores:
            found.setdefault(name, []).append(row)
    return dict(sorted(found.items()))


def scoreboard(
    task: Task, samples: Sequence[Sample], outcomes: dict[str, Outcomes], subject: str, models: Helpers
) -> tuple[dict[str, Any], dict[str, Outcomes]]:
    """What summary.json holds from any command, and the outcomes of the baselines that `subject` has to beat."""
    labelled = [sample for sample in samples if sample.target is not None]
    baselines = score_baselines(task, samples, models)
    summary = {
        "task": task.name,
        "metric": task.metric,
        **({"declining_earns": credit_of(task)} if credit_of(task) else {}),
        "results": {name: summarise(found, samples, task) for name, found in outcomes.items()},
        "baselines": {name: summarise(found, samples, task) for name, found in baselines.items()},
        "warnings": task.warnings(labelled) if labelled else [],
        "unlabelled": len(samples) - len(labelled),
        "failed": {name: sum(bool(o.failure) for o in found.values()) for name, found in outcomes.items()},
        **judge_agreement(task, samples, outcomes[subject], models),
        "comparison": comparison(outcomes, samples, task.metric, models),
    }
    return summary, {name: found for name, found in baselines.items() if name not in task.ceilings}


def summarise(outcomes: Outcomes, samples: Sequence[Sample], task: Task) -> dict[str, Any]:
    """A strategy's entry in summary.json."""
    entry = {}
    for kind, rows in kinds(samples).items():
        slices: dict[str, dict[str, list[Sample]]] = {}
        for row in (done := scored(rows, outcomes)):
            for key, names in (("by_ambiguity", [row.ambiguity] if row.ambiguous else []), ("by_tag", task.tags(row))):
                for name in filter(None, names):
                    slices.setdefault(key, {}).setdefault(name, []).append(row)
        if done:
            entry[kind] = _scores(outcomes, rows, task.metric) | {
                key: {name: _scores(outcomes, named[name], task.metric) for name in sorted(named)}
                for key, named in slices.items()
            }
        for name, members in rows_by_field(outcomes, rows).items():
            entry[kind].setdefault("by_field", {})[name] = _score(outcomes, members, FIELD + name)
    return entry


def _score(outcomes: Outcomes, rows: Sequence[Sample], metric: str) -> dict[str, Any]:
    score = estimate([outcomes[row.id].measures[metric] for row in rows], [row.group for row in rows])
    return {"n": len(rows), "score": score.value, "ci": score.interval and list(score.interval), "groups": score.groups}


def _scores(outcomes: Outcomes, samples: Sequence[Sample], metric: str) -> dict[str, Any]:
    rows = scored(samples, outcomes)
    done = [outcomes[row.id] for row in rows]
    names = dict.fromkeys(name for outcome in done for name in outcome.measures if not name.startswith(FIELD))
    return {
        **_score(outcomes, rows, metric),
        "metrics": {name: ratio([o.measures[name] for o in done if name in o.measures]) for name in names},
        "failed": len(samples) - len(rows),
        "cut_off": sum(outcome.cut_off for outcome in done),
        "parse_failures": sum(outcome.unparsed for outcome in done),
        "calls_per_row": sum(len(outcome.steps) for outcome in done) / len(done),
    }


def described(found: Estimate) -> dict[str, Any]:
    return {"difference": found.value, "ci": found.interval and list(found.interval), "groups": found.groups}


def prediction_rows(name: str, outcomes: Outcomes, samples: Sequence[Sample], metric: str) -> list[dict[str, Any]]:
    """A strategy's lines in predictions.jsonl."""
    rows = []
    for sample in samples:
        outcome = outcomes[sample.id]
        row = {"id": sample.id, "strategy": name, "prediction": outcome.prediction, "score": outcome.score(metric)}
        row |= {"instruction": sample.instruction, "ambiguous": sample.ambiguous}
        row |= {"rewrite": outcome.rewrite} if outcome.rewrite else {}
        row |= {"lessons": list(outcome.lessons)} if outcome.lessons else {}
        row |= {"fields": outcome.field_scores} if outcome.field_scores else {}
        row |= {"parse_failure": True} if outcome.unparsed else {}
        if (decision := outcome.decision) and decision.confidence is not None:
            row |= {"status": decision.status, "confidence": decision.confidence}
            row |= {"guess": decision.guess} if decision.status == "declined" else {}
        row["steps"] = [{key: getattr(step, key) for key in _STEP_KEYS} for step in outcome.steps]
        if outcome.failure:
            row["failure"] = f"{outcome.failure.kind}: {outcome.failure.message}"
        rows.append(row)
    return rows


def score_predictions(task: Task, samples: Sequence[Sample], predictions: Sequence[Any], helpers: Helpers) -> Outcomes:
    jobs = (measured(task, sample, one, helpers) for sample, one in zip(samples, predictions, strict=True))
    return {sample.id: outcome for sample, outcome in zip(samples, run(gather(jobs)), strict=True)}


def score_baselines(task: Task, samples: Sequence[Sample], helpers: Helpers) -> dict[str, Outcomes]:
    """Each kind of row gets the baseline that suits it best."""
    found: dict[str, Outcomes] = {}
    for rows in kinds([sample for sample in samples if sample.target is not None]).values():
        for name, predictions in task.baselines(rows, helpers).items():
            found.setdefault(name, {}).update(score_predictions(task, rows, predictions, helpers))
    return found


def comparison(outcomes: dict[str, Outcomes], rows: Sequence[Sample], metric: str, models: Helpers) -> dict[str, Any]:
    """The `comparison` of summary.json. Costs are for a row, and count a cached reply at what it first took."""
    table = {name: costs(found, models) for name, found in outcomes.items()}
    if "direct" not in outcomes:
        return table
    tested = []
    for name, entry in table.items():
        entry["relative"] = {cost: entry[cost] / base if (base := table["direct"][cost]) else None for cost in _COSTS}
        for kind, members in kinds(rows).items() if name != "direct" else ():
            if lead := compare(outcomes[name], outcomes["direct"], members, metric):
                entry[kind] = described(lead) | {"p": lead.p_value if lead.interval else None, "p_corrected": None}
                tested += [entry[kind]] if lead.interval else []
    for one, corrected in zip(tested, holm([one["p"] for one in tested]), strict=True):
        one["p_corrected"] = corrected
    return table


def costs(outcomes: Outcomes, models: Helpers, role: str | None = None) -> dict[str, Any]:
    """For a row: of all its calls, or of one role's."""
    steps = [step for outcome in outcomes.values() for step in outcome.steps if role in (None, step.role)]
    tariffs = {role: model.info().tariff for role, model in models.items()}
    totals: dict[str, float] = {"calls": len(steps), "tokens": sum(step.usage.tokens for step in steps)}
    totals["money"] = sum(tariffs.get(step.role, Tariff()).money(step.usage) for step in steps)
    totals["seconds"] = sum(step.usage.seconds for step in steps)
    for_a_row = {name: total / len(outcomes) for name, total in totals.items()}
    return {"parse_failures": sum(outcome.unparsed for outcome in outcomes.values()), **for_a_row}


def judge_agreement(task: Task, samples: Sequence[Sample], outcomes: Outcomes, helpers: Helpers) -> dict[str, Any]:
    """For summary.json. By the labels, an answer is right if it matches a reference or shares half its words.

    Where some rows are judged by the rubric alone, these are judged again without their references, as those were.
    """
    rows = [row for row in scored(samples, outcomes) if {"judge", "token_f1"} <= outcomes[row.id].measures.keys()]
    rows = [row for row in rows if outcomes[row.id].measures.get(ANSWERED) != Measure(0.0)]  # no answer was judged
    rows, judged = rows[:_MOST_ROWS], outcomes
    if rows and any(sample.target is None for sample in samples):
        predictions = [outcomes[row.id].prediction for row in rows]
        try:
            judged = score_predictions(task, [replace(row, target=None) for row in rows], predictions, helpers)
        except CapReached as error:
            logging.getLogger(__name__).warning("The judge is not checked against your labels: %s", error)
            return {}
    if not (rows := scored(rows, judged)):
        return {}
    by_judge = [judged[row.id].measures["judge"].value >= RIGHT for row in rows]
    by_label = [any(outcomes[row.id].measures[name].value >= RIGHT for name in _BY_LABEL) for row in rows]
    return {"judge_agreement": {"rows": len(rows), **agreement_of(by_label, by_judge)}}
