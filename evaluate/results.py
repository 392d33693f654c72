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
log = logging.getLogger(__name__)
_COSTS = ("calls", "tokens", "seconds")
_MOST_ROWS_CHECKED = 200
"""The judge is checked against the labels on so many rows at most, since each may take another call."""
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
    """The role of the model that took the call."""
    request: Request | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Decision:
    """An answer, or the reason that there is none."""

    text: str
    status: Status = "answered"
    probability: float | None = None
    """The probability of the text, where the model gives log-probabilities."""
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
    """The ids of the lessons that applied."""
    by_rule: tuple[str, ...] = ()
    """The rewrites that took no call."""

    @property
    def cut_off(self) -> bool:
        return status_of(self.prediction, self.steps, self.decision) == "cut off"

    def score(self, metric: str) -> float | None:
        return ratio([self.measures[metric]]) if self.measures else None

    @property
    def field_scores(self) -> dict[str, float]:
        """Returns each field's score by its name, for a row whose reference is an object."""
        return {name.removeprefix(FIELD): one.value for name, one in self.measures.items() if name.startswith(FIELD)}

    @property
    def rewrite(self) -> str:
        by_call = [step.text for step in self.steps if step.name == "rewrite"]
        return "\n".join(dict.fromkeys([*self.by_rule, *by_call]))


Outcomes = dict[str, Outcome]
"""The outcome of each row, by its id."""


async def measured(task: Task, sample: Sample, prediction: Any, helpers: Helpers) -> Outcome:
    """Scores a prediction. A row that cannot be scored, for want of a reference, keeps it and has no measures."""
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
    """Returns the rows that have a score in all of the outcomes."""

    def has_every_score(row: Sample) -> bool:
        return all(row.id in outcomes and outcomes[row.id].measures for outcomes in all_outcomes)

    return [row for row in samples if has_every_score(row)]


def compare(first: Outcomes, second: Outcomes, samples: Sequence[Sample], metric: str) -> Estimate | None:
    """Estimates the first score less the second, paired row by row. Returns None if no row has both."""
    rows = scored(samples, first, second)
    if not rows:
        return None
    return difference(_measures(first, rows, metric), _measures(second, rows, metric), [row.group for row in rows])


def _measures(outcomes: Outcomes, rows: Sequence[Sample], metric: str) -> list[Measure]:
    return [outcomes[row.id].measures[metric] for row in rows]


def kinds(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Sorts the rows into "ambiguous" and "general". A kind without rows is left out."""
    both = {
        "ambiguous": [row for row in samples if row.ambiguous],
        "general": [row for row in samples if not row.ambiguous],
    }
    return {name: rows for name, rows in both.items() if rows}


def rows_by_field(outcomes: Outcomes, samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Returns, for each field, the rows that have a score in it."""
    found: dict[str, list[Sample]] = {}
    for row in scored(samples, outcomes):
        for name in outcomes[row.id].field_scores:
            found.setdefault(name, []).append(row)
    return dict(sorted(found.items()))


def scoreboard(
    task: Task, samples: Sequence[Sample], outcomes: dict[str, Outcomes], subject: str, models: Helpers
) -> tuple[dict[str, Any], dict[str, Outcomes]]:
    """Returns what summary.json holds from any command, and the outcomes of the baselines that `subject` must beat."""
    labelled = [sample for sample in samples if sample.target is not None]
    baselines = score_baselines(task, samples, models)
    summary: dict[str, Any] = {"task": task.name, "metric": task.metric}
    if credit := credit_of(task):
        summary["declining_earns"] = credit
    summary |= {
        "results": {name: summarise(found, samples, task) for name, found in outcomes.items()},
        "baselines": {name: summarise(found, samples, task) for name, found in baselines.items()},
        "warnings": task.warnings(labelled) if labelled else [],
        "unlabelled": len(samples) - len(labelled),
        "failed": {name: _count_failed(found) for name, found in outcomes.items()},
    }
    summary |= judge_agreement(task, samples, outcomes[subject], models)
    summary["comparison"] = comparison(outcomes, samples, task.metric, models)
    to_beat = {name: found for name, found in baselines.items() if name not in task.ceilings}
    return summary, to_beat


def _count_failed(outcomes: Outcomes) -> int:
    return sum(bool(outcome.failure) for outcome in outcomes.values())


def summarise(outcomes: Outcomes, samples: Sequence[Sample], task: Task) -> dict[str, Any]:
    """Makes a strategy's entry in summary.json: for each kind of row, its scores overall, by slice and by field."""
    entries = {}
    for kind, rows in kinds(samples).items():
        done = scored(rows, outcomes)
        if not done:
            continue
        entry = _scores(outcomes, rows, task.metric)
        for key, slices in _slices(done, task).items():
            entry[key] = {name: _scores(outcomes, slices[name], task.metric) for name in sorted(slices)}
        if by_field := rows_by_field(outcomes, rows):
            entry["by_field"] = {name: _score(outcomes, members, FIELD + name) for name, members in by_field.items()}
        entries[kind] = entry
    return entries


def _slices(rows: Sequence[Sample], task: Task) -> dict[str, dict[str, list[Sample]]]:
    """Returns the rows of each slice by its name, under "by_ambiguity" and "by_tag"."""
    slices: dict[str, dict[str, list[Sample]]] = {}

    def add(row: Sample, key: str, name: str) -> None:
        if name:
            slices.setdefault(key, {}).setdefault(name, []).append(row)

    for row in rows:
        if row.ambiguous:
            add(row, "by_ambiguity", row.ambiguity)
        for tag in task.tags(row):
            add(row, "by_tag", tag)
    return slices


def _score(outcomes: Outcomes, rows: Sequence[Sample], metric: str) -> dict[str, Any]:
    score = estimate(_measures(outcomes, rows, metric), [row.group for row in rows])
    return {"n": len(rows), "score": score.value, "ci": _interval_as_json(score), "groups": score.groups}


def _interval_as_json(found: Estimate) -> list[float] | None:
    return list(found.interval) if found.interval else None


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
    """Writes a difference as summary.json holds it."""
    return {"difference": found.value, "ci": _interval_as_json(found), "groups": found.groups}


def prediction_rows(name: str, outcomes: Outcomes, samples: Sequence[Sample], metric: str) -> list[dict[str, Any]]:
    """Makes a strategy's lines in predictions.jsonl."""
    return [_prediction_row(name, outcomes[sample.id], sample, metric) for sample in samples]


def _prediction_row(strategy: str, outcome: Outcome, sample: Sample, metric: str) -> dict[str, Any]:
    row = {
        "id": sample.id,
        "strategy": strategy,
        "prediction": outcome.prediction,
        "score": outcome.score(metric),
        "instruction": sample.instruction,
        "ambiguous": sample.ambiguous,
    }
    only_if_present = {
        "rewrite": outcome.rewrite,
        "lessons": list(outcome.lessons),
        "fields": outcome.field_scores,
        "parse_failure": outcome.unparsed,
    }
    row |= {key: value for key, value in only_if_present.items() if value}
    decision = outcome.decision
    if decision and decision.confidence is not None:
        row["status"] = decision.status
        row["confidence"] = decision.confidence
        if decision.status == "declined":
            row["guess"] = decision.guess
    row["steps"] = [{key: getattr(step, key) for key in _STEP_KEYS} for step in outcome.steps]
    if outcome.failure:
        row["failure"] = f"{outcome.failure.kind}: {outcome.failure.message}"
    return row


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
    """Makes the `comparison` of summary.json: each strategy's costs, and its lead over asking directly.

    Costs are for a row, and count a cached reply at what it first took.
    """
    table = {name: costs(found, models) for name, found in outcomes.items()}
    if "direct" not in outcomes:
        return table
    leads: list[dict[str, Any]] = []
    for name, entry in table.items():
        entry["relative"] = _relative_costs(entry, table["direct"])
        if name != "direct":
            by_kind = _leads_by_kind(outcomes[name], outcomes["direct"], rows, metric)
            entry.update(by_kind)
            leads += by_kind.values()
    tested = [lead for lead in leads if lead["p"] is not None]
    for lead, corrected in zip(tested, holm([lead["p"] for lead in tested]), strict=True):
        lead["p_corrected"] = corrected
    return table


def _relative_costs(own: Mapping[str, float], direct: Mapping[str, float]) -> dict[str, float | None]:
    return {cost: own[cost] / direct[cost] if direct[cost] else None for cost in _COSTS}


def _leads_by_kind(own: Outcomes, direct: Outcomes, rows: Sequence[Sample], metric: str) -> dict[str, dict[str, Any]]:
    """A lead on too few groups for an interval gets no p-value."""
    leads = {}
    for kind, members in kinds(rows).items():
        if lead := compare(own, direct, members, metric):
            p_value = lead.p_value if lead.interval else None
            leads[kind] = described(lead) | {"p": p_value, "p_corrected": None}
    return leads


def costs(outcomes: Outcomes, models: Helpers, role: str | None = None) -> dict[str, Any]:
    """Returns the mean costs of a row: those of all its calls, or of the calls to the model in one role."""
    steps = [step for outcome in outcomes.values() for step in outcome.steps if role in (None, step.role)]
    tariffs = {name: model.info().tariff for name, model in models.items()}
    totals = {
        "calls": len(steps),
        "tokens": sum(step.usage.tokens for step in steps),
        "money": sum(tariffs.get(step.role, Tariff()).money(step.usage) for step in steps),
        "seconds": sum(step.usage.seconds for step in steps),
    }
    for_a_row = {name: total / len(outcomes) for name, total in totals.items()}
    return {"parse_failures": sum(outcome.unparsed for outcome in outcomes.values()), **for_a_row}


def judge_agreement(task: Task, samples: Sequence[Sample], outcomes: Outcomes, helpers: Helpers) -> dict[str, Any]:
    """Measures, for summary.json, how often the judge agrees with the labels.

    By the labels, an answer is right if it matches a reference or shares half its words. Where some rows are judged by
    the rubric alone, the labelled ones are judged again without their references, so that the same judge is checked.
    """
    rows = [row for row in scored(samples, outcomes) if _is_judged_and_labelled(outcomes[row.id])]
    rows = rows[:_MOST_ROWS_CHECKED]
    judged = outcomes
    if rows and any(sample.target is None for sample in samples):
        without_references = [replace(row, target=None) for row in rows]
        predictions = [outcomes[row.id].prediction for row in rows]
        try:
            judged = score_predictions(task, without_references, predictions, helpers)
        except CapReached as error:
            log.warning("The judge is not checked against your labels: %s", error)
            return {}
    rows = scored(rows, judged)
    if not rows:
        return {}
    by_judge = [judged[row.id].measures["judge"].value >= RIGHT for row in rows]
    by_label = [any(outcomes[row.id].measures[name].value >= RIGHT for name in _BY_LABEL) for row in rows]
    return {"judge_agreement": {"rows": len(rows), **agreement_of(by_label, by_judge)}}


def _is_judged_and_labelled(outcome: Outcome) -> bool:
    """A row that was declined has no answer for the judge to see."""
    was_declined = outcome.measures.get(ANSWERED) == Measure(0.0)
    return "judge" in outcome.measures and "token_f1" in outcome.measures and not was_declined
