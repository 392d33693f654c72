"""The verdict as a value: the action that follows from the evidence, and the questions that stay open."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from evaluate.statistics import Estimate
from optimize.selection import wording
from optimize.selection.evidence import Evidence, Obstacle, Safety

Gain = Literal["proven", "frame only", "unproven", "none"]
Action = Literal["deploy", "deploy frame", "keep", "withheld"]
Flaw = Literal["baseline cut off", "baseline failed", "too few photos"]

_MOST_MORE_PHOTOS = 2000
"""No more than this is suggested, unless the user already has more."""


@dataclass(frozen=True, slots=True)
class Withheld:
    flaw: Flaw
    sentence: str


@dataclass(frozen=True, slots=True)
class Verdict:
    gain: Gain
    selected: Evidence
    frame: Evidence | None
    """The answer frame's own, where there is one that differs from the user's prompt."""
    photos: float
    """How many groups the user needed for so many to be judged."""
    subject: str = "the experience"
    vague: bool = True
    """Whether the target rows are the vague ones. Where none is vague, they are all the rows."""
    only_a_frame: bool = False
    """Whether the selected candidate does just what the frame does."""
    withheld: Withheld | None = None
    caveats: tuple[str, ...] = ()
    doubt: str = ""
    """Why a gain is unproven although its interval lies above 0. Nothing is deployed under a doubt."""
    unmet_limit: str = ""
    """Why the user's limit on the error is not met. Nothing is deployed then."""
    frame_may_stand_in: bool = True
    """False where a limit on the error takes declining, which the frame alone does not do."""
    incumbent_does_harm: bool = False
    """Against the user's prompt. A run may start from a candidate that no verdict has passed."""

    @property
    def keeps(self) -> Literal["incumbent", "direct"]:
        """What the user is to run if nothing is deployed."""
        return "incumbent" if "incumbent" in self.over and not self.incumbent_does_harm else "direct"

    @property
    def action(self) -> Action:
        """The advice, the report's colour and the alias `champion` follow from this alone."""
        if self.withheld:
            return "withheld"
        if self.doubt or self.unmet_limit:
            return "keep"
        deployable = self.selected.obstacle is None
        if deployable and self.gain == "proven":
            return "deploy"
        frame = self.frame if self.frame_may_stand_in else None
        if frame and (frame.obstacle is None or frame.wins_on_general_rows):
            return "deploy frame"
        # It is proven better than what the user has, and the cheaper frame cannot take its place.
        return "deploy" if deployable else "keep"

    @property
    def reason(self) -> Flaw | Obstacle | Literal["error limit"] | None:
        """Why nothing is deployed."""
        if self.withheld:
            return self.withheld.flaw
        if self.unmet_limit:
            return "error limit"
        if self.action != "keep":
            return None
        return self.selected.obstacle or "unproven"

    @property
    def champion(self) -> bool:
        """Whether the alias moves: to the selected candidate on "deploy", and to the frame on "deploy frame"."""
        return self.action in ("deploy", "deploy frame")

    @property
    def over(self) -> dict[str, Estimate]:
        return self.selected.over

    @property
    def slices(self) -> dict[str, Estimate | None]:
        return self.selected.slices

    def safety(self, name: str) -> Safety:
        return self.selected.safety[name]

    @property
    def in_question(self) -> Evidence:
        """That of the contender which the advice is about."""
        return self.frame if self.frame and self.action == "deploy frame" else self.selected

    def more_for_gains(self) -> dict[str, int]:
        """By rival: about how many more photos would prove the first lead that is still open."""
        if (
            self.withheld
            or self.doubt
            or self.reason in ("harmed", "fails", "no better than a baseline", "error limit")
        ):
            return {}
        rival = next((name for name in ("incumbent", "direct", "framed") if not self.selected.beats(name)), None)
        if rival and (count := self._more_photos(self.over[rival], 0.0)):
            return {rival: count}
        return {}

    def more_for_safety(self) -> dict[str, int]:
        """By slice, for what is deployed: about how many more photos would rule out a loss."""
        evidence = self.in_question
        if not self.champion:
            return {}
        return {
            name: count
            for name, lead in evidence.slices.items()
            if lead
            and evidence.safety[name] == "undetermined"
            and (count := self._more_photos(lead, -evidence.tolerance))
        }

    def more_groups(self) -> dict[str, int]:
        """Both together. A question is left out if the rows lean the wrong way, or it would take absurdly many."""
        gains = {f"gain over {rival}": count for rival, count in self.more_for_gains().items()}
        return gains | {f"{name} rows": count for name, count in self.more_for_safety().items()}

    def _more_photos(self, lead: Estimate, bound: float) -> int | None:
        if (needed := lead.groups_to_clear(bound)) is None:
            return None
        more = 10 * math.ceil(self.photos * (needed - lead.groups) / lead.groups / 10)
        return more if more <= max(_MOST_MORE_PHOTOS, self.photos) else None

    def advice(self) -> str:
        return wording.advice(self)

    def sentences(self) -> list[str]:
        """The first can stand alone, as a headline."""
        return wording.sentences(self)

    def as_json(self) -> dict[str, Any]:
        sentences = self.sentences()
        return {
            "action": self.action,
            "reason": self.reason,
            "keeps": self.keeps,
            "gain": self.gain,
            "champion": self.champion,
            **self.selected.as_json(),
            "frame": self.frame.as_json() if self.frame else None,
            "caveats": list(self.caveats),
            "more_images": self.more_groups(),
            "text": " ".join(sentences),
            "sentences": sentences,
            "advice": self.advice(),
        }
