"""What MLflow shows of each candidate, as a child run. Its scores are from selection, never from the test rows."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from evaluate.data.sample import Sample
from evaluate.files import digest
from evaluate.words import words
from optimize.experience import Experience
from optimize.selection.leaderboard import Candidate, Leaderboard
from pipelines.report import figures
from pipelines.tracking.protocol import ChildRun
from pipelines.tracking.tracker import Tracker

_SELECTED_COLOUR = "#0072b2"
_OTHERS_COLOUR = "#c5cad1"
_MOST_LINES = 40
"""A part of a prompt becomes at most so many parameters. The last of them holds all the lines that remain."""
_MOST_LINES_IN_ONE = 4
"""A frame or a system text of up to so many lines is easier to read as one parameter."""


def view_columns(rows: Sequence[Sample]) -> list[str]:
    """The scores and the outcome come first, since a small window has room for no more."""
    *scores, count, calls = _headings(rows).values()
    return [*scores, "outcome", count, calls, "place"]


def _headings(rows: Sequence[Sample]) -> dict[str, str]:
    return figures.candidate_columns(any(row.ambiguous for row in rows))


def child_runs(leaderboard: Leaderboard, selected: Candidate | None, tracker: Tracker) -> dict[str, ChildRun]:
    """Returns the candidates as they stand, by name and best first. `selected` is None while the search goes on."""
    tracker.private.add(leaderboard.rows, leaderboard.outcomes.values())
    headings = _headings(leaderboard.rows)
    records = [{"name": one.name, "candidate": one, **leaderboard.standing(one)} for one in leaderboard.candidates]
    children = {}
    for place, record in enumerate(figures.in_order(records, selected.name if selected else None), 1):
        candidate = record["candidate"]
        standing = {key: value for key, value in record.items() if key not in ("name", "candidate")}
        note = tracker.shown(leaderboard.notes.get(candidate, ""))
        tags = _tags(candidate, note, tracker.folder.path.name, is_selected=candidate is selected)
        metrics = {title: figures.rounded(key, standing[key]) for key, title in headings.items() if key in standing}
        metrics["place"] = float(place)
        if selected:
            metrics |= {f"val_{key}": value for key, value in standing.items()}
        children[candidate.name] = ChildRun(tags, params_of(candidate), metrics, step=standing["rows"])
    return children


def _tags(candidate: Candidate, note: str, run_name: str, is_selected: bool) -> dict[str, str]:
    return {
        "kind": candidate.kind,
        "note": note,
        "run": run_name,
        "selected": "true" if is_selected else "false",
        "outcome": figures.candidate_outcome(candidate.kind, note, is_selected),
        "mlflow.runColor": _SELECTED_COLOUR if is_selected else _OTHERS_COLOUR,
    }


def finished(child: ChildRun, candidate: Candidate, experience: Experience, scored_on: str) -> ChildRun:
    """Adds the candidate's files, and a digest by which a resumed run knows that it need not write them again."""
    tags = child.tags | {"scored on": scored_on}
    metrics = dict(child.metrics)
    texts = {"experience.json": experience.model_dump_json(indent=1), "prompts.txt": experience.text(True)}
    if reflection := candidate.reflection:
        tags["reflection"] = reflection.status
        tags["rejections"] = "; ".join(dict.fromkeys(reason for reason, _ in reflection.rejected))
        metrics["experience_characters"] = len(reflection.after)
        if reflection.before_summary:
            metrics["characters_before_summary"] = len(reflection.before_summary)
        texts["reflection.json"] = json.dumps(asdict(reflection), indent=1)
    tags["digest"] = digest([tags, metrics, texts])[:12]
    return replace(child, tags=tags, metrics=metrics, texts=texts)


def params_of(candidate: Candidate) -> dict[str, str]:
    """Each part of the prompts is a parameter, so that the UI's comparison marks the parts that differ.

    A list, such as of lessons, has a parameter for each line.
    """
    params = {}
    for title, text in candidate.strategy.sections().items():
        key = f"prompt/{title.removesuffix(' 1')}"
        lines = text.split("\n", _MOST_LINES - 1)
        if title in ("answer", "system") and len(lines) <= _MOST_LINES_IN_ONE:
            params[key] = text
        else:
            stripped = [line.strip() for line in lines]
            params |= {f"{key}/{_name_of(line)}": line for line in stripped if line}
    params["strategy"] = getattr(candidate.strategy, "name", type(candidate.strategy).__name__)
    if candidate.seed is not None:
        params["seed"] = str(candidate.seed)
    if candidate.round is not None:
        params["round"] = str(candidate.round)
    return params


def _name_of(line: str) -> str:
    """A line is named by its first words and its hash, not by its number, so that an added line moves no other."""
    first_words = " ".join(words(line)[:3])
    return f"{first_words[:24]} {digest(line)[:4]}"
