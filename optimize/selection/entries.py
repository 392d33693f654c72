"""The entries that a run tests, their files in its folder, and which of them its verdict advises."""

from collections.abc import Mapping
from typing import Any, Literal

Entry = Literal["selected", "framed", "incumbent", "direct"]
FILES: dict[Entry, str] = {"selected": "experience.json", "framed": "frame.json", "incumbent": "incumbent.json"}
"""The files in a run's folder. The user's own prompt, `direct`, is recorded inside experience.json."""
NAMES: dict[Entry, str] = {
    "selected": "the learned experience",
    "framed": "the answer frame",
    "incumbent": "the experience that the run started from",
    "direct": "your own prompt, unchanged",
}


def advised_entry(summary: Mapping[str, Any]) -> Entry:
    """Reads the advice from the summary.json of an `optimize` run."""
    verdict = summary["verdict"]
    action = verdict.get("action")
    if not action:  # the first release did not write it
        action = "deploy" if verdict["champion"] else "keep"
    if action == "deploy":
        return "selected"
    if action == "deploy frame":
        return "framed"
    keeps: Entry | None = verdict.get("keeps")
    if not keeps:  # the second release did not write it
        keeps = "incumbent" if "incumbent" in summary["results"] else "direct"
    return keeps
