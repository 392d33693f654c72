"""What a reader must know before trusting the scores, for the page, the terminal and a notebook."""

from typing import Any

from pipelines.report import labels


def cut_off(entry: dict[str, Any]) -> int:
    return sum(scores["cut_off"] for scores in entry.values())


def no_frame_won(summary: dict[str, Any]) -> bool:
    results = summary["results"]
    same = "framed" in results and results["framed"] == results.get("direct")
    return same and not summary.get("verdict", {}).get("frame")


def warnings(summary: dict[str, Any]) -> list[str]:
    said = []
    if "stopped" in summary:
        said.append(f"Learning ended early, with the best so far: {summary['stopped']}")
    entries_of: dict[str, list[str]] = {}
    for name, entry in summary["results"].items():
        problems = []
        if failed := summary["failed"][name]:
            problems.append(f"{failed} rows failed or have no prediction, and are left out of the scores.")
        if count := cut_off(entry):
            problems.append(f"{count} of the answers were cut off at prompt.max_tokens, and score 0.")
        for problem in problems:
            entries_of.setdefault(problem, []).append(labels.entry(name))
    return [*said, *(f"{', '.join(names)}: {problem}" for problem, names in entries_of.items())]


def remarks(summary: dict[str, Any]) -> list[str]:
    """What the table of scores does not show."""
    said = []
    if summary.get("synthetic"):
        said.append("These rows are the built-in synthetic set. Expect smaller gains on real photos.")
    if no_frame_won(summary) and any(one["kind"] == "frame" for one in summary.get("candidates", [])):
        said.append("No answer frame, a template that says how to word the answer, did better than your prompt.")
    said += [one["text"] for one in summary.get("differences", [])]
    if count := summary.get("unlabelled"):
        said.append(f"{count:,} rows came without a right answer.")
    if judge := summary.get("judge_agreement"):
        kappa = "" if judge["kappa"] is None else f" (Cohen's kappa {judge['kappa']:.2f})"
        said.append(
            f"The judge agrees with the right answer on {judge['agreement']:.0%} of {judge['rows']:,} rows "
            f"that have one{kappa}."
        )
    return said


def lessons(summary: dict[str, Any]) -> list[str]:
    """What became of the lessons and examples that the run was given, where that is not that they are kept and help."""
    said = []
    for one in summary.get("lessons", []):
        finding = labels.LESSON_STATUS[one["status"]]
        if one.get("change") == "dropped":
            said.append(f"Dropped from the starting experience ({finding}): {one['text']}")
        elif one["source"] == "user" and not (one["frozen"] and one["status"] == "helps"):
            said.append(f"Your lesson is {'kept' if one['frozen'] else 'left out'} ({finding}): {one['text']}")
    if dropped := summary.get("examples", {}).get("dropped"):
        said.append(
            f"{len(dropped)} of the starting experience's examples are not in this one. summary.json lists them."
        )
    return said


def regression(summary: dict[str, Any]) -> list[str]:
    """The comparison with an earlier run, if there is one. The first sentence is its headline."""
    if "regression" not in summary:
        return []
    found = summary["regression"]
    today, earlier = labels.entry(found["entry"]), labels.entry(found["baseline_entry"])
    return [*found["sentences"], f"Compared: {today} in this run, with {earlier} in {found['baseline']}."]


def models(summary: dict[str, Any]) -> str:
    return " ".join(f"{role.capitalize()}: {name}." for role, name in summary.get("models", {}).items())
