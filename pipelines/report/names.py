"""The words that people see for the keys and values of summary.json."""

KINDS = {"ambiguous": "vague", "general": "general"}
LESSON_STATUS = {
    "helps": "helps",
    "untested": "no row could test it",
    "unproven": "unproven: too little evidence",
    "not needed": "not needed: its rows are right without it",
    "wrong": "wrong: its rows stay wrong, or it breaks some",
    "replaced": "another wording did better",
    "rejected": "says the same as one that you rejected",
    "dictates": "it dictates a reply",
    "merged": "merged into another",
}
_LABELS = {
    "direct": "your prompt",
    "framed": "answer frame alone",
    "selected": "selected experience",
    "prompted": "best prompt, no classifier",
    "incumbent": "starting experience",
    "constant": "commonest answer",
}


def label(name: str) -> str:
    """Returns what people see for an entry of summary.json."""
    return _LABELS.get(name, name)
