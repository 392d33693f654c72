"""From what a method found to experiences, and to the record of how they were learned."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from evaluate.models import ModelInfo
from evaluate.tasks.protocol import Task
from optimize.experience import Experience, Source, second_model_parts
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate
from optimize.strategies.composed import lessons_of
from optimize.strategies.empirical import advice_in
from optimize.strategies.one_prompt import as_one_prompt
from optimize.strategies.parts.lessons import Lesson
from optimize.strategies.parts.rules import notes
from optimize.teacher.reflection import Reflection


@dataclass(frozen=True, slots=True)
class Freezer:
    """Makes an experience of any candidate, with the scores that this candidate earned."""

    task: Task
    findings: Findings
    summary: dict[str, Any]
    data_hash: str
    learned_from: Collection[str]
    student: ModelInfo
    disambiguator: ModelInfo | None = None
    rejected: tuple[Lesson, ...] = ()

    def __call__(self, candidate: Candidate) -> Experience:
        second = self.disambiguator if second_model_parts(candidate.strategy) else None
        source = Source(
            run_id=self.summary["run_id"],
            candidate=candidate.name,
            data_hash=self.data_hash,
            learned_from=tuple(sorted(self.learned_from)),
        )
        experience = Experience(
            task=self.task.name,
            task_settings=self.task.model_dump(mode="json", include=set(self.task.frozen_keys), exclude_none=True),
            strategy=candidate.strategy,
            rejected=self.rejected,
            needs=tuple(sorted(candidate.strategy.needs)),
            student=self.student.identity | self.student.connection,
            disambiguator=second.identity | second.connection if second else None,
            source=source,
        )
        return experience.with_scores(self._scores(candidate))

    def _scores(self, candidate: Candidate) -> dict[str, Any]:
        leaderboard = self.findings.leaderboard
        validation = [row for row in leaderboard.rows if row.split == "validation"]
        scores = {
            "metric": self.task.metric,
            "direct_prompt": leaderboard.direct.strategy.prompt.model_dump(),
            "selection": {"on": _selection_rows(self.findings), **leaderboard.standing(candidate)},
            "validation": leaderboard.standing(candidate, validation),
        }
        for entry, tested in (("framed", leaderboard.framed), ("selected", self.findings.selected)):
            if candidate is tested:
                scores["test"] = {kind: one["score"] for kind, one in self.summary["results"][entry].items()}
        pasteable = self.summary["pasteable"]
        if candidate.name == pasteable["candidate"]:
            scores["test"] = pasteable["test"]
        if not as_one_prompt(candidate.strategy):
            scores["pasteable"] = pasteable
        if candidate is self.findings.selected:
            scores["gain"] = self.summary["verdict"]["gain"]
        return scores


def _selection_rows(findings: Findings) -> str:
    return "train and validation" if any(row.split == "train" for row in findings.leaderboard.rows) else "validation"


def marked_reflections(findings: Findings) -> list[Reflection]:
    """Returns the teacher's rounds, each marked with whether the selected candidate holds it or builds on it."""
    accepted = [one for one in findings.reflections if one.status == "accepted"]
    held = _held_as_lessons(accepted, findings.selected) + _held_as_advice(accepted, findings.selected)
    return [replace(one, in_experience=one in held) for one in findings.reflections]


def _held_as_lessons(accepted: list[Reflection], selected: Candidate) -> list[Reflection]:
    """Returns the rounds that drafted one of its lessons, or that summarised them all."""
    lessons = lessons_of(selected.strategy)
    texts = {lesson.text for lesson in lessons}
    drafts = [one for one in accepted if one.sample_ids and not texts.isdisjoint(one.after.split("\n"))]
    summaries = [one for one in accepted if lessons and one.after == notes(lessons)]
    return drafts + summaries


def _held_as_advice(accepted: list[Reflection], selected: Candidate) -> list[Reflection]:
    """Returns the round that wrote its advice, and the earlier rounds of that chain."""
    advice = advice_in(selected.strategy)
    for last in accepted:
        if last.after == advice and selected.seed in (None, last.chain):
            return [one for one in accepted if one.chain == last.chain and one.round <= last.round]
    return []


def learning_summary(findings: Findings) -> dict[str, Any]:
    """Returns the part of summary.json that says how the selected candidate was learned."""
    leaderboard = findings.leaderboard
    reflections = marked_reflections(findings)
    candidates = [
        {
            "name": one.name,
            "kind": one.kind,
            **leaderboard.standing(one),
            "calls_spent": leaderboard.spent.get(one),
            "note": leaderboard.notes.get(one, ""),
        }
        for one in leaderboard.candidates
    ]
    return {
        "selected": findings.selected.name,
        "selection_rows": _selection_rows(findings),
        "candidates": candidates,
        "reflections": {
            "rounds": len(reflections),
            "accepted": sum(one.status == "accepted" for one in reflections),
            "summarised": sum(bool(one.before_summary) for one in reflections),
            "in_experience": sum(one.in_experience for one in reflections),
        },
        **findings.details,
    }
