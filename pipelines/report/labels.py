"""The names that people see, for the keys of summary.json. They are the verdict's own words."""

from typing import Any

_ENTRIES = {
    "direct": "your prompt",
    "framed": "answer frame alone",
    "selected": "selected experience",
    "incumbent": "starting experience",
    "constant": "constant answer",
}
_MEANINGS = {
    "direct": "the instruction as it is, in the template that you began with (direct in the files).",
    "framed": "the best template found for saying how to word the answer. It takes no extra call (framed).",
    "selected": "the lessons and prompts that this run chose and froze. They may rewrite an instruction first.",
    "incumbent": "the one that start= named, scored again on these rows (incumbent).",
    "constant": "the one answer that scores best when given to every row.",
    "always declining": "the reply for an unsure answer, given to every row.",
}
LESSON_STATUS = {
    "helps": "helps",
    "untested": "no row could test it",
    "unproven": "too little evidence",
    "not needed": "not needed: its rows are right without it",
    "wrong": "wrong: its rows stay wrong, or it breaks some",
    "replaced": "another wording did better",
    "merged": "merged into another",
}
CHANGES = {"fixed": "fixed", "broke": "broke", "same": "unchanged", "failed": "call failed"}


def entry(name: str) -> str:
    return _ENTRIES.get(name, name)


def meanings(names: list[str]) -> dict[str, str]:
    """Of those entries whose names are ours."""
    return {entry(name): _MEANINGS[name] for name in names if name in _MEANINGS}


def selection_rows(summary: dict[str, Any]) -> str:
    """What the candidates' scores are from."""
    if "selection_rows" not in summary:
        return "rows outside the test"
    if "train" in summary["selection_rows"]:
        return "train and validation rows, each scored without the examples from its own photo (cross-fitted)"
    return "validation rows"


def tone(verdict: dict[str, Any]) -> str:
    """`good`, `bad`, `withheld` or `neutral`. Only what is to be deployed is good."""
    action = verdict.get("action")
    if action in ("deploy", "deploy frame"):
        return "good"
    if action == "withheld":
        return "withheld"
    return (
        "bad" if verdict.get("reason") in ("harmed", "fails", "no better than a baseline", "error limit") else "neutral"
    )
