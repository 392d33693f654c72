"""A run's result in plain words, from its summary. The page, the terminal and a notebook all open with this."""

from dataclasses import dataclass
from typing import Any

from evaluate.data.records import listed
from evaluate.tasks.vqa.extraction import EXACT_ROWS
from optimize.selection.verdict import GRAVE
from optimize.selection.wording import counted
from pipelines.report.names import KINDS as KINDS  # the page's template reads it from here
from pipelines.report.names import LESSON_STATUS, label

_MOST_NAMED = 8
"""How many untried subjects one sentence names. The rest are in summary.json."""
_MOST_OF_A_FATE = 2
"""How many lessons with the same fate are quoted. The rest are in the report."""
_WEAK_FIELD_SCORE = 0.5
"""Under this score, most of a field's values are wrong."""


def subject(summary: dict[str, Any]) -> str:
    """Returns the name of the entry that the verdict's figures are about."""
    verdict = summary.get("verdict", {})
    if named := summary.get("subject") or verdict.get("subject"):
        return str(named)
    return "framed" if verdict.get("action") == "deploy frame" else "selected"


def tone(summary: dict[str, Any]) -> str:
    """Returns `good`, `bad`, `withheld` or `neutral`. Only what is to be deployed is good."""
    verdict = summary.get("verdict", {})
    if verdict.get("reason") in GRAVE or summary.get("regression", {}).get("regressed"):
        return "bad"
    if verdict.get("champion"):
        return "good"
    return "withheld" if verdict.get("action") == "withheld" else "neutral"


def to_deploy(summary: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the summary's `deployment` if the verdict advises a change."""
    return summary.get("deployment") if summary.get("verdict", {}).get("champion") else None


@dataclass(frozen=True, slots=True)
class Contest:
    """The comparison on which the verdict's advice rests."""

    evidence: dict[str, Any]
    """The verdict itself, or its part about the frame where the advice is to deploy that."""
    rival: str
    """The entry that had to be beaten."""


def deciding_contest(verdict: dict[str, Any]) -> Contest:
    evidence = verdict["frame"] if verdict["action"] == "deploy frame" else verdict
    rival = "incumbent" if "incumbent" in evidence["over"] else "direct"
    return Contest(evidence, rival)


def answers(summary: dict[str, Any]) -> dict[str, str]:
    """Answers the four questions of the first screen, with at most five numbers in all.

    Without a verdict, only the first question is answered.
    """
    if "verdict" not in summary:
        return {"What should I do?": _advice_without_a_verdict(summary)}
    return {
        "What should I do?": summary["verdict"]["advice"],
        "How much does it gain?": _gain(summary),
        "How sure is that?": " ".join([_certainty(summary), *_limits_of_the_measure(summary)]),
        "What changes in my prompt?": _what_changes(summary),
    }


def _advice_without_a_verdict(summary: dict[str, Any]) -> str:
    if sentences := regression(summary):
        return sentences[0]
    if not any(summary["results"].values()):
        return "No row has a score, so there are predictions only: see predictions.jsonl."
    return "For a verdict, score your prompt beside another: strategies=[direct] experience=FILE."


@dataclass(frozen=True, slots=True)
class _Headline:
    """The one lead that the first screen quotes."""

    lead: dict[str, Any]
    on_rows: str
    """Words such as " on vague rows". They are empty where there is only one kind of row."""


def _headline(summary: dict[str, Any]) -> _Headline:
    verdict = summary["verdict"]
    contest = deciding_contest(verdict)
    lead = contest.evidence["over"][contest.rival]
    wins_by_general_rows = verdict["champion"] and lead["ci"][0] <= 0
    if wins_by_general_rows:
        return _Headline(contest.evidence["slices"]["general"], " on general rows")
    has_vague_rows = any("ambiguous" in entry for entry in summary["results"].values())
    return _Headline(lead, " on vague rows" if has_vague_rows else "")


def _gain(summary: dict[str, Any]) -> str:
    verdict = summary["verdict"]
    if verdict["action"] == "withheld":
        return str(verdict["sentences"][0])
    contest = deciding_contest(verdict)
    headline = _headline(summary)
    rival = "your prompt" if contest.rival == "direct" else "the experience that you started from"
    said = [f"{_signed(headline.lead['difference'])} points of {summary['metric']}{headline.on_rows}, against {rival}."]

    general = contest.evidence["slices"]["general"]
    over_the_frame = contest.evidence["over"].get("framed")
    is_the_frame = summary["results"].get("framed") == summary["results"][subject(summary)]
    if headline.on_rows and general["verdict"] == "harmed":
        said.append(f"On general rows it loses {-100 * general['difference']:.1f}.")
    elif verdict["frame"] and over_the_frame and not is_the_frame:
        frame = "the best answer frame, a template that only says how to word the answer"
        said.append(f"Against {frame}: {_signed(over_the_frame['difference'])}.")

    if "classifier" in summary and verdict["action"] != "deploy frame":
        from_classifier = summary["classifier"]["classifier"]["difference"]
        said.append(f"Of that, {_signed(from_classifier)} is from the classifier.")
    return " ".join(said)


def _certainty(summary: dict[str, Any]) -> str:
    verdict = summary["verdict"]
    if verdict["action"] == "withheld":
        return "Nothing is claimed."
    lead = _headline(summary).lead
    low, high = lead["ci"]
    if low > 0 and (verdict["champion"] or verdict["gain"] != "unproven"):
        claim = "The gain is proven"
    elif high < 0:
        claim = "The loss is proven"
    else:
        claim = "It may be chance"
    interval = f"it very likely lies between {_signed(low)} and {_signed(high)}"
    return f"{claim}: on {lead['groups']} held-out photos, {interval}."


def _signed(difference: float) -> str:
    """Writes a difference between two scores in points, with its sign."""
    return f"{100 * difference:+.1f}"


def _limits_of_the_measure(summary: dict[str, Any]) -> list[str]:
    said = []
    if summary.get("by_agreement"):
        said.append("Without right answers, this is agreement with the model's answer to the corrected request.")
    judge = summary.get("judge_against_ratings")
    if judge and summary["verdict"]["action"] != "withheld":
        if judge["rows"]:
            said.append(f"A judge measured it, which agrees with {judge['agreement']:.0%} of the ratings.")
        else:
            said.append("A judge measured it.")
    if summary.get("synthetic"):
        said.append("These rows are the built-in synthetic set, so expect other gains on your own.")
    return said


def _what_changes(summary: dict[str, Any]) -> str:
    verdict = summary["verdict"]
    if not verdict["champion"]:
        return "Nothing."
    deployment = to_deploy(summary) or {}
    if changes := deployment.get("changes"):
        return " ".join(changes)
    return f"It is replaced by {label(verdict.get('subject', ''))}."


def per_thousand(summary: dict[str, Any]) -> list[str]:
    """Says what production would cost, with what was learned and without."""
    comparison = summary["comparison"]
    ours = subject(summary)
    names = list(comparison)
    if ours in comparison:  # the user's prompt may be the subject itself, or may not have been scored
        names = [name for name in dict.fromkeys([ours, "direct"]) if name in comparison]
    costs = []
    for name in names:
        tokens = 1000 * comparison[name].get("tokens", 0)
        money = 1000 * comparison[name].get("money", 0)
        if not tokens:
            continue
        cost = f"{label(name)} {tokens:,.0f} tokens"
        if money:
            cost += f", {money:,.3f} at your prices"
        costs.append(cost)
    return [f"A thousand requests take: {'; '.join(costs)}."] if costs else []


def cut_off(entry: dict[str, Any]) -> int:
    """Counts an entry's answers that ran out of tokens, over all kinds of row."""
    return sum(scores["cut_off"] for scores in entry.values())


def no_frame_won(summary: dict[str, Any]) -> bool:
    """Tells whether the best answer frame is just the user's own prompt."""
    results = summary["results"]
    scores_the_same = "framed" in results and results["framed"] == results.get("direct")
    return scores_the_same and not summary.get("verdict", {}).get("frame")


def warnings(summary: dict[str, Any]) -> list[str]:
    """Says what went wrong in the run. Entries that have the same problem share one sentence."""
    said = []
    if "stopped" in summary:
        said.append(f"The run ended early: {summary['stopped']} The same command continues it.")
    entries_with: dict[str, list[str]] = {}
    for name, entry in summary["results"].items():
        for problem in _problems(entry, summary["failed"][name]):
            entries_with.setdefault(problem, []).append(label(name))
    said += [f"{', '.join(names)}: {problem}" for problem, names in entries_with.items()]
    return said + _weak_fields(summary)


def _problems(entry: dict[str, Any], failed: int) -> list[str]:
    problems = []
    if failed:
        problems.append(f"{failed} rows failed or have no prediction, and are left out of the scores.")
    if too_long := cut_off(entry):
        problems.append(f"{too_long} of the answers were cut off at prompt.max_tokens, and score 0.")
    if unread := sum(scores["parse_failures"] for scores in entry.values()):
        problems.append(f"{unread} replies lack what was asked for.")
    return problems


def _weak_fields(summary: dict[str, Any]) -> list[str]:
    """A proven gain over a prompt that scores nothing may still be of no use."""
    said = []
    for scores in summary["results"].get(subject(summary), {}).values():
        by_field = scores.get("by_field", {})
        weak = [name for name, field in by_field.items() if field["score"] < _WEAK_FIELD_SCORE]
        if weak:
            exact = scores["metrics"][EXACT_ROWS]
            said.append(
                f"Most values are still wrong in {listed(weak)}, and {exact:.0%} of the rows are right in every field. "
                "Try a stronger student, or for small print a larger student.image_size or student.image_splitting."
            )
    return said


def remarks(summary: dict[str, Any]) -> list[str]:
    """Says what the table of scores does not show."""
    said = []
    if summary.get("synthetic") and "verdict" not in summary:
        said.append("These rows are the built-in synthetic set. Expect smaller gains on real photos.")
    frames_were_tried = any(candidate["kind"] == "frame" for candidate in summary.get("candidates", []))
    if frames_were_tried and no_frame_won(summary):
        said.append("No answer frame, a template that says how to word the answer, did better than your prompt.")
    said += [difference["text"] for difference in summary.get("differences", [])]
    if count := summary.get("unlabelled"):
        said.append(f"{count:,} rows came without a right answer.")
    if judge := summary.get("judge_agreement"):
        kappa = "" if judge["kappa"] is None else f" (Cohen's kappa {judge['kappa']:.2f})"
        share = f"{judge['agreement']:.0%} of {judge['rows']:,} rows"
        said.append(f"The judge agrees with the right answer on {share} that have one{kappa}.")
    return said


def doubtful(summary: dict[str, Any]) -> list[str]:
    """Points to the references that may be wrong, if there are any."""
    count = summary.get("doubtful_references")
    if not count:
        return []
    rows = counted(count, "training row")
    return [f"On {rows} the model is sure of another answer than yours. Check those references in doubtful.csv."]


def lesson_changes(summary: dict[str, Any], with_left_out: bool = True) -> list[str]:
    """Says what the table of lessons does not show: dropped and unproven ones, missing labels, and what was left."""
    said = _fates(summary.get("lessons", []), with_left_out)
    if labels := summary.get("labels"):
        rows = sum(counts["rows"] for counts in labels.values())
        not_listed = sum(counts["not_listed"] for counts in labels.values())
        said.append(
            f"Of the {rows:,} test rows with a list of labels, {not_listed:,} want an answer that is not on it."
        )
    if untried := summary.get("left_untried"):
        named = ", ".join(f'"{topic}"' for topic in untried[:_MOST_NAMED])
        if len(untried) > _MOST_NAMED:
            named += f" and {len(untried) - _MOST_NAMED} more, listed in summary.json"
        said.append(f"These recur, but the budget left no room to try them: {named}.")
    if dropped := summary.get("examples", {}).get("dropped"):
        said.append(f"{len(dropped)} of the starting experience's examples are not in this one. See summary.json.")
    return said


def _fates(lessons: list[dict[str, Any]], with_left_out: bool) -> list[str]:
    """Quotes the first few lessons of each fate."""
    by_fate: dict[str, list[str]] = {}
    for lesson in lessons:
        if fate := _fate(lesson, with_left_out):
            by_fate.setdefault(fate, []).append(lesson["text"])
    said = []
    for fate, texts in by_fate.items():
        said += [f"{fate}: {text}" for text in texts[:_MOST_OF_A_FATE]]
        if len(texts) > _MOST_OF_A_FATE:
            said[-1] += f" Likewise {len(texts) - _MOST_OF_A_FATE} more, which the report lists."
    return said


def _fate(lesson: dict[str, Any], with_left_out: bool) -> str:
    """Returns what has to be said of a lesson beside the table of frozen ones, or "" if nothing has."""
    finding = LESSON_STATUS[lesson["status"]]
    is_proven = lesson["status"] == "helps"
    if lesson.get("change") == "dropped":
        return f"Dropped from the starting experience ({finding})"
    if lesson.get("review") == "pinned":
        return "" if is_proven else f"Kept, since you pinned it ({finding})"
    if lesson["source"] == "user":
        if lesson["frozen"]:
            return "" if is_proven else f"Your lesson is kept ({finding})"
        return f"Your lesson is left out ({finding})"
    lives_on_in_other_words = lesson["status"] in ("replaced", "merged")
    if lesson["frozen"] or lives_on_in_other_words or not with_left_out:
        return ""
    return f"Left out ({finding})"


def regression(summary: dict[str, Any]) -> list[str]:
    """Tells the comparison with an earlier run, if there is one. The first sentence is its headline."""
    if "regression" not in summary:
        return []
    found = summary["regression"]
    today = label(found["entry"])
    earlier = label(found["baseline_entry"])
    return [*found["sentences"], f"Compared: {today} in this run, with {earlier} in {found['baseline']}."]


def models(summary: dict[str, Any]) -> str:
    """Names the model in each role."""
    return " ".join(f"{role.capitalize()}: {name}." for role, name in summary.get("models", {}).items())
