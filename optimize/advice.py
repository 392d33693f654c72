"""What a run stands for: the one thing that its verdict advises the user to run."""

from collections.abc import Mapping
from typing import Any, Literal

Entry = Literal["selected", "framed", "incumbent", "direct"]
FILES: dict[Entry, str] = {"selected": "experience.json", "framed": "frame.json", "incumbent": "incumbent.json"}
"""In a run's folder. The user's own prompt, `direct`, is recorded inside experience.json."""
NAMES: dict[Entry, str] = {
    "selected": "the learned experience",
    "framed": "the answer frame",
    "incumbent": "the experience that the run started from",
    "direct": "your own prompt, unchanged",
}


def advised_entry(summary: Mapping[str, Any]) -> Entry:
    """From the summary.json of an `optimize` run. The first release has no `action`, and the second no `keeps`."""
    verdict = summary["verdict"]
    action = verdict.get("action") or ("deploy" if verdict["champion"] else "keep")
    if action in ("deploy", "deploy frame"):
        return "selected" if action == "deploy" else "framed"
    keeps: Entry = verdict.get("keeps") or ("incumbent" if "incumbent" in summary["results"] else "direct")
    return keeps
