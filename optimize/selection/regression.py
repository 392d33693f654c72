"""Today's scores against an earlier run's, row by row: the gate for CI."""

from collections.abc import Mapping, Sequence
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.results import Outcomes, described, kinds
from evaluate.statistics import Estimate, chance_of_a_drop, changes_by_group, difference, holm
from evaluate.tasks.protocol import Measure
from optimize.selection.wording import counted

_FALSE_ALARMS = 0.025
"""How often noise may trip the gate: so often on the two kinds of row together, and as often on all the slices."""
_BLATANT_DROP = 0.5
_BLATANT_ROWS = 3
"""A kind of row that loses half of the scale and this many whole rows has regressed, on however few photos."""
_ONE_SIDED_DROP = 0.2
_ONE_SIDED_PHOTOS = 4
"""So has one that loses this much, with this many photos worse and none better."""
_ROUNDING = 1e-9
_LABELS = {"ambiguous": "Vague", "general": "General"}


def check_regression(
    today: Outcomes,
    earlier: Mapping[str, float],
    samples: Sequence[Sample],
    slices: Mapping[str, Sequence[Sample]],
    metric: str,
    tolerance: float,
) -> dict[str, Any]:
    """For summary.json. A regression is a drop of more than `tolerance` that equal models would rarely give.

    Every row weighs the same, since a stored run keeps each row's score and no weight. A row that now fails scores 0.
    The first of the sentences can stand alone, as a headline.
    """
    rows = [row for row in samples if row.id in earlier and row.id in today]
    if not (rows := [row for row in rows if today[row.id].measures or today[row.id].failure]):
        raise UserError("baseline: no row has a score in both runs. Score the same file, with the same split and seed.")
    now = {row.id: today[row.id].score(metric) or 0.0 for row in rows}
    moves = {name: round(score - earlier[name], 9) for name, score in now.items()}
    changes: dict[str, dict[str, Any]] = {}
    for parts, are_kinds in ((kinds(rows), True), (slices, False)):
        chances = {}
        for name, members in parts.items():
            if not (shared := [row for row in members if row.id in moves]):
                continue
            ours, theirs = ([Measure(scores[row.id]) for row in shared] for scores in (now, earlier))
            lead = difference(ours, theirs, [row.group for row in shared])
            worse, better = sum(moves[row.id] < 0 for row in shared), sum(moves[row.id] > 0 for row in shared)
            is_blatant = are_kinds and lead.value < -tolerance and _is_blatant(lead, len(shared))
            changes[name] = {"regressed": is_blatant, "rows": len(shared), "worse": worse, "better": better}
            changes[name] |= described(lead)
            if worse or better:  # any other part could raise no false alarm, so the correction does not count it
                chances[name] = chance_of_a_drop(lead)
        for name, chance in zip(chances, holm(list(chances.values())), strict=True):
            changes[name]["regressed"] |= chance < _FALSE_ALARMS and changes[name]["difference"] < -tolerance
    found = {
        "regressed": any(change["regressed"] for change in changes.values()),
        "changes": changes,
        "worse": sorted((name for name, move in moves.items() if move < 0), key=moves.__getitem__),
        "now_failing": [row.id for row in rows if today[row.id].failure],
        "only_today": len(samples) - len(rows),
        "only_earlier": len(earlier.keys() - moves.keys()),
    }
    said = _sentences(found, tolerance)
    return found | {"text": " ".join(said), "sentences": said}


def _is_blatant(lead: Estimate, rows: int) -> bool:
    drop, by_photo = -lead.value, changes_by_group(lead)
    one_sided = by_photo.max() < _ROUNDING and (by_photo < -_ROUNDING).sum() >= _ONE_SIDED_PHOTOS
    collapsed = drop >= _BLATANT_DROP and round(drop * rows, 6) >= _BLATANT_ROWS
    return bool(collapsed or (one_sided and drop >= _ONE_SIDED_DROP))


def _sentences(found: dict[str, Any], tolerance: float) -> list[str]:
    said = [f"There is {'a' if found['regressed'] else 'no'} regression against the earlier run."]
    for name, change in found["changes"].items():
        lead, rows = change["difference"], counted(change["rows"], "row")
        lower = "lower, within gate.tolerance" if lead >= -tolerance else "lower, but that may be chance"
        finding = "regressed" if change["regressed"] else "no worse" if lead >= 0 else lower
        finding += f" ({100 * lead:+.1f} points; of {rows}, {change['worse']} got worse and {change['better']} better)"
        has_moved = change["worse"] or change["better"]
        said.append(f"{_LABELS.get(name, name)} rows: {finding if has_moved else f'unchanged ({rows})'}.")
    notes = {
        "The call now fails on {} that had a score. Each counts as a wrong answer.": len(found["now_failing"]),
        "Not compared: {} without a score in the earlier run.": found["only_today"],
        "Not compared: {} that only the earlier run scored.": found["only_earlier"],
    }
    return said + [note.format(counted(count, "row")) for note, count in notes.items() if count]
