"""A run's result in plain words, from its summary. The page, the terminal and a notebook all open with this."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evaluate.data.records import listed
from evaluate.models import HostedModel, Model
from evaluate.tasks import BUILTIN
from evaluate.tasks.vqa.extraction import EXACT_ROWS
from optimize.experience import Experience, as_one_prompt
from optimize.prompts import fill
from optimize.selection.verdict import GRAVE
from optimize.selection.wording import counted
from optimize.strategies.composed import lessons_in, part_in
from optimize.strategies.direct import Plain
from optimize.strategies.empirical import advice_in, as_composed
from optimize.strategies.parts.choosers import Selector
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.few_shot import SecondModelRewriter
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.labels import Classifier, LabelMap
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.parts.protocol import Rewriter
from optimize.strategies.protocol import Prompt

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
_MOST_NAMED = 8
_MOST_OF_A_FATE = 2
_OPTIONS = "Options: (the labels of the request's kind)."
_LABELS = {
    "direct": "your prompt",
    "framed": "answer frame alone",
    "selected": "selected experience",
    "prompted": "best prompt, no classifier",
    "incumbent": "starting experience",
    "constant": "commonest answer",
}
_WAYS = {
    "prompt": "The lessons go before every request.",
    "matching": "The lessons that match a request's words go before it.",
    "rule": "A request with a lesson's word is first reworded as that lesson says, which takes no extra call.",
    "call": "The model first rewords a request by the lessons that match it, in an extra call.",
}
_PARTS: dict[Any, str] = {
    LabelMap: "The model's words are then turned into your labels, by a table.",
    Classifier: "A small classifier picks the label from the model's inner numbers, so a prompt alone cannot do this.",
    Rewriter: "A vague request may first be reworded, in an extra call.",
    SecondModelRewriter: "Your second model does that.",
    Selector: "An unsure answer is asked for again in other words, and the best one is picked.",
    Decliner: "Where the answer is likely to be wrong, the model declines to give it.",
}


def label(name: str) -> str:
    """What people see for an entry of summary.json."""
    return _LABELS.get(name, name)


def short(path: Path) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def program(name: str) -> str:
    """How to start a command from where the user is. `make run` activates no environment."""
    return f"visual-o1 {name}" if shutil.which("visual-o1") else f"{short(Path(sys.executable))} -m pipelines.{name}"


def deployment(own: Prompt, advised: Experience, reference: Any, models: Mapping[str, Model]) -> dict[str, Any]:
    """For summary.json: the two prompts, what else changes, and the command that deploys `advised`."""
    strategy = advised.strategy
    fields = part_in(strategy, Fields)
    new, changes = _changes_for_fields(strategy, fields) if fields else _changes(own, strategy)
    changes += [said for kind, said in _PARTS.items() if part_in(as_composed(strategy), kind)]
    changes += [f'That call is told: "{advice}"'] if (advice := advice_in(strategy)) else []
    keys = [f"experience={short(reference)}"] + ["format=mlflow"] * (advised.task != "vqa")
    for role in ("student", "disambiguator") if advised.disambiguator else ("student",):
        if isinstance(model := models.get(role), HostedModel):
            named = model.model_dump(include={"name", "base_url", "api_key_env", "api_version"}, exclude_none=True)
            keys += [f"{role}=openai", *(f"{role}.{key}={value}" for key, value in named.items())]
    command = f"{program('serve' if advised.task == 'vqa' else 'export')} {shlex.join(keys)}"
    before, after = ("\n\n".join(filter(None, (one.system, one.template))) for one in (own, new))
    is_usable = advised.task in BUILTIN and isinstance(reference, str | Path)
    return {"own_prompt": before, "prompt": after, "changes": changes, "command": command if is_usable else ""}


def _changes(own: Prompt, strategy: Plain) -> tuple[Prompt, list[str]]:
    """The prompt to show, and sentences on what the frame and the lessons change."""
    part = lessons_in(strategy) or Lessons()
    new = as_one_prompt(strategy) or strategy.prompt
    if any(lesson.labels and lesson.listed for lesson in part.lessons):
        new = new.changed(template=f"{_OPTIONS}\n{new.template}")
    changes = []
    if strategy.prompt.template != own.template:
        changes.append("The words around the request change.")
    if any(lesson.is_a_meaning or not lesson.is_for_one_kind for lesson in part.lessons):
        changes.append(_WAYS[part.way])
    if any(lesson.is_for_one_kind and lesson.listed for lesson in part.lessons):
        changes.append("A request of a kind that it has learned gets that kind's labels and rules, and no other does.")
    return new, changes


def _changes_for_fields(strategy: Plain, fields: Fields) -> tuple[Prompt, list[str]]:
    part = lessons_in(strategy) or Lessons()
    if fields.asking == "in one call":
        change = "The request is followed by the fields" + (", each with its lessons." if part.lessons else ".")
        return fields.one_prompt(fields.forms[0], strategy.prompt, part), [change]
    template = fill(fields.frame, instruction="(the field's name)")
    if part.lessons:
        template = f"(the field's labels and rules)\n{template}"
    if fields.with_request:
        template = f"{{instruction}}\n{template}"
    change = "The model is asked for each field in a call of its own, and code builds the object."
    return strategy.prompt.changed(template=template), [change]


def tone(summary: dict[str, Any]) -> str:
    """`good`, `bad`, `withheld` or `neutral`. Only what is to be deployed is good."""
    verdict = summary.get("verdict", {})
    if verdict.get("reason") in GRAVE or summary.get("regression", {}).get("regressed"):
        return "bad"
    return "good" if verdict.get("champion") else "withheld" if verdict.get("action") == "withheld" else "neutral"


def to_deploy(summary: dict[str, Any]) -> dict[str, Any] | None:
    """The `deployment`, if the verdict advises a change."""
    return summary.get("deployment") if summary.get("verdict", {}).get("champion") else None


def answers(summary: dict[str, Any]) -> dict[str, str]:
    """The four questions with their answers, which hold at most five numbers. Without a verdict, only the first."""
    if "verdict" not in summary:
        advice = "For a verdict, score your prompt beside another: strategies=[direct] experience=FILE."
        if not any(summary["results"].values()):
            advice = "No row has a score, so there are predictions only: see predictions.jsonl."
        return {"What should I do?": [*regression(summary), advice][0]}
    verdict = summary["verdict"]
    is_withheld = verdict["action"] == "withheld"
    gain, certainty = (verdict["sentences"][0], "Nothing is claimed.") if is_withheld else _gain(summary)
    if summary.get("by_agreement"):
        certainty += " Without right answers, this is agreement with the model's answer to the corrected request."
    if (judge := summary.get("judge_against_ratings")) and not is_withheld:
        certainty += " A judge measured it"
        certainty += f", which agrees with {judge['agreement']:.0%} of the ratings." if judge["rows"] else "."
    if summary.get("synthetic"):
        certainty += " These rows are the built-in synthetic set, so expect other gains on your own."
    changes = (to_deploy(summary) or {}).get("changes") or [f"It is replaced by {label(verdict.get('subject', ''))}."]
    return {
        "What should I do?": verdict["advice"],
        "How much does it gain?": gain,
        "How sure is that?": certainty,
        "What changes in my prompt?": " ".join(changes) if verdict["champion"] else "Nothing.",
    }


def deciding_lead(verdict: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The evidence that the advice is about, and the rival that it had to beat."""
    evidence = verdict["frame"] if verdict["action"] == "deploy frame" else verdict
    return evidence, "incumbent" if "incumbent" in evidence["over"] else "direct"


def _gain(summary: dict[str, Any]) -> tuple[str, str]:
    verdict, (evidence, rival) = summary["verdict"], deciding_lead(summary["verdict"])
    lead, general = evidence["over"][rival], evidence["slices"]["general"]
    rows = " on vague rows" * any("ambiguous" in entry for entry in summary["results"].values())
    if verdict["champion"] and lead["ci"][0] <= 0:
        lead, rows = general, " on general rows"
    against = "your prompt" if rival == "direct" else "the experience that you started from"
    gain = f"{100 * lead['difference']:+.1f} points of {summary['metric']}{rows}, against {against}."
    is_the_frame = summary["results"].get("framed") == summary["results"][subject(summary)]
    if rows and general["verdict"] == "harmed":
        gain += f" On general rows it loses {-100 * general['difference']:.1f}."
    elif verdict["frame"] and not is_the_frame and (beyond := evidence["over"].get("framed")):
        frame = "the best answer frame, a template that only says how to word the answer"
        gain += f" Against {frame}: {100 * beyond['difference']:+.1f}."
    if "classifier" in summary and verdict["action"] != "deploy frame":
        gain += f" Of that, {100 * summary['classifier']['classifier']['difference']:+.1f} is from the classifier."
    low, high = (100 * end for end in lead["ci"])
    is_proven = low > 0 and (verdict["champion"] or verdict["gain"] != "unproven")
    claim = "The gain is proven" if is_proven else "The loss is proven" if high < 0 else "It may be chance"
    interval = f"it very likely lies between {low:+.1f} and {high:+.1f}"
    return gain, f"{claim}: on {lead['groups']} held-out photos, {interval}."


def subject(summary: dict[str, Any]) -> str:
    """The entry that the verdict's figures are about."""
    verdict = summary.get("verdict", {})
    return str(
        summary.get("subject")
        or verdict.get("subject")
        or ("framed" if verdict.get("action") == "deploy frame" else "selected")
    )


def per_thousand(summary: dict[str, Any]) -> list[str]:
    """What production would cost, with what was learned and without."""
    ours, costs = subject(summary), []
    for name in (ours, "direct") if ours in summary["comparison"] else summary["comparison"]:
        tokens, money = (1000 * summary["comparison"][name].get(key, 0) for key in ("tokens", "money"))
        costs += [f"{label(name)} {tokens:,.0f} tokens" + f", {money:,.3f} at your prices" * bool(money)] * bool(tokens)
    return [f"A thousand requests take: {'; '.join(costs)}."] if costs else []


def cut_off(entry: dict[str, Any]) -> int:
    return sum(scores["cut_off"] for scores in entry.values())


def no_frame_won(summary: dict[str, Any]) -> bool:
    results = summary["results"]
    same = "framed" in results and results["framed"] == results.get("direct")
    return same and not summary.get("verdict", {}).get("frame")


def warnings(summary: dict[str, Any]) -> list[str]:
    said = [f"The run ended early: {summary['stopped']} The same command continues it."] if "stopped" in summary else []
    entries_of: dict[str, list[str]] = {}
    for name, entry in summary["results"].items():
        failed = summary["failed"][name], "rows failed or have no prediction, and are left out of the scores"
        too_long = cut_off(entry), "of the answers were cut off at prompt.max_tokens, and score 0"
        unread = sum(scores["parse_failures"] for scores in entry.values()), "replies lack what was asked for"
        for count, what in (failed, too_long, unread):
            if count:
                entries_of.setdefault(f"{count} {what}.", []).append(label(name))
    said += [f"{', '.join(names)}: {problem}" for problem, names in entries_of.items()]
    return said + _weak_fields(summary)


def _weak_fields(summary: dict[str, Any]) -> list[str]:
    """A proven gain over a prompt that scores nothing may still be of no use."""
    said = []
    for scores in summary["results"].get(subject(summary), {}).values():
        if weak := [name for name, one in scores.get("by_field", {}).items() if one["score"] < 0.5]:
            exact = scores["metrics"][EXACT_ROWS]
            said.append(
                f"Most values are still wrong in {listed(weak)}, and {exact:.0%} of the rows are right in every field. "
                "Try a stronger student, or for small print a larger student.image_size or student.image_splitting."
            )
    return said


def remarks(summary: dict[str, Any]) -> list[str]:
    """What the table of scores does not show."""
    said = []
    if summary.get("synthetic") and "verdict" not in summary:
        said.append("These rows are the built-in synthetic set. Expect smaller gains on real photos.")
    if no_frame_won(summary) and any(one["kind"] == "frame" for one in summary.get("candidates", [])):
        said.append("No answer frame, a template that says how to word the answer, did better than your prompt.")
    said += [one["text"] for one in summary.get("differences", [])]
    if count := summary.get("unlabelled"):
        said.append(f"{count:,} rows came without a right answer.")
    if judge := summary.get("judge_agreement"):
        kappa = "" if judge["kappa"] is None else f" (Cohen's kappa {judge['kappa']:.2f})"
        share = f"{judge['agreement']:.0%} of {judge['rows']:,} rows"
        said.append(f"The judge agrees with the right answer on {share} that have one{kappa}.")
    return said


def doubtful(summary: dict[str, Any]) -> list[str]:
    if not (count := summary.get("doubtful_references")):
        return []
    rows = counted(count, "training row")
    return [f"On {rows} the model is sure of another answer than yours. Check those references in doubtful.csv."]


def _fate(lesson: dict[str, Any], with_left_out: bool) -> str:
    """What has to be said of a lesson beside the table of frozen ones, or ""."""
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
    is_a_mere_wording = lesson["status"] in ("replaced", "merged")
    return f"Left out ({finding})" if with_left_out and not (lesson["frozen"] or is_a_mere_wording) else ""


def lesson_changes(summary: dict[str, Any], with_left_out: bool = True) -> list[str]:
    """What the table of lessons does not show: dropped and unproven ones, missing labels, and what was left."""
    by_fate: dict[str, list[str]] = {}
    for lesson in summary.get("lessons", []):
        if fate := _fate(lesson, with_left_out):
            by_fate.setdefault(fate, []).append(lesson["text"])
    said = []
    for fate, texts in by_fate.items():
        said += [f"{fate}: {text}" for text in texts[:_MOST_OF_A_FATE]]
        if len(texts) > _MOST_OF_A_FATE:
            said[-1] += f" Likewise {len(texts) - _MOST_OF_A_FATE} more, which the report lists."
    if labels := summary.get("labels"):
        rows, not_listed = (sum(counts[name] for counts in labels.values()) for name in ("rows", "not_listed"))
        said.append(
            f"Of the {rows:,} test rows with a list of labels, {not_listed:,} want an answer that is not on it."
        )
    if left := summary.get("left_untried"):
        named = ", ".join(f'"{subject}"' for subject in left[:_MOST_NAMED])
        more = f" and {len(left) - _MOST_NAMED} more, listed in summary.json" if len(left) > _MOST_NAMED else ""
        said.append(f"These recur, but the budget left no room to try them: {named}{more}.")
    if dropped := summary.get("examples", {}).get("dropped"):
        said.append(f"{len(dropped)} of the starting experience's examples are not in this one. See summary.json.")
    return said


def regression(summary: dict[str, Any]) -> list[str]:
    """The comparison with an earlier run, if there is one. The first sentence is its headline."""
    if "regression" not in summary:
        return []
    found = summary["regression"]
    today, earlier = label(found["entry"]), label(found["baseline_entry"])
    return [*found["sentences"], f"Compared: {today} in this run, with {earlier} in {found['baseline']}."]


def models(summary: dict[str, Any]) -> str:
    return " ".join(f"{role.capitalize()}: {name}." for role, name in summary.get("models", {}).items())
