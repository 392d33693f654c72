"""What a run gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimize.experience import Experience
from pipelines.report import notices
from pipelines.report.page import summary_html


@dataclass(frozen=True, slots=True, repr=False)
class Result:
    summary: dict[str, Any]
    """As in summary.json. It is empty after a dry run."""
    output_dir: Path
    experience: Experience | None = None
    """What the verdict of `optimize` advises: the learned experience, the frame, or what the user had."""
    frame: Experience | None = None
    """The best answer frame alone."""
    selected: Experience | None = None
    """The candidate that selection chose, whatever the verdict."""

    def __repr__(self) -> str:
        lines = []
        if verdict := self.summary.get("verdict"):
            lines += [verdict["advice"], *verdict["sentences"]]
        lines += self.summary.get("regression", {}).get("sentences", [])
        for name, entry in self.summary.get("results", {}).items():
            lines.append(
                f"{name}: " + ", ".join(f"{100 * one['score']:.1f} on {kind} rows" for kind, one in entry.items())
            )
        lines += [f"Lesson: {one['text']}" for one in self.summary.get("lessons", []) if one["frozen"]]
        lines += notices.lessons(self.summary)
        return "\n".join([*lines, f"The files are in {self.output_dir}" if self.summary else "A dry run."])

    def _repr_html_(self) -> str | None:
        return summary_html(self.summary) if self.summary else None
