"""Sets each strategy against direct: what it gains, and what it costs."""

from collections.abc import Sequence
from typing import Any

from evaluate.data.sample import Sample
from evaluate.results import Outcomes, compare, described, kinds
from evaluate.statistics import holm

_COSTS = ("calls", "tokens", "seconds")


def comparison(outcomes: dict[str, Outcomes], samples: Sequence[Sample], metric: str) -> dict[str, Any]:
    """The `comparison` of summary.json. Costs are for a row, and count a cached reply at what it first took."""
    table = {name: _costs(found) for name, found in outcomes.items()}
    if "direct" not in outcomes:
        return table
    tested = []
    for name, entry in table.items():
        entry["relative"] = {cost: entry[cost] / base if (base := table["direct"][cost]) else None for cost in _COSTS}
        if name == "direct":
            continue
        for kind, rows in kinds(samples).items():
            if lead := compare(outcomes[name], outcomes["direct"], rows, metric):
                entry[kind] = described(lead) | {"p": None, "p_corrected": None}
                if lead.interval:
                    entry[kind]["p"] = lead.p_value
                    tested.append(entry[kind])
    for one, corrected in zip(tested, holm([one["p"] for one in tested]), strict=True):
        one["p_corrected"] = corrected
    return table


def _costs(outcomes: Outcomes) -> dict[str, Any]:
    usages = [step.usage for outcome in outcomes.values() for step in outcome.steps]
    return {
        "parse_failures": sum(outcome.unparsed for outcome in outcomes.values()),
        "calls": len(usages) / len(outcomes),
        "tokens": sum(usage.prompt_tokens + usage.completion_tokens for usage in usages) / len(outcomes),
        "seconds": sum(usage.seconds for usage in usages) / len(outcomes),
    }
