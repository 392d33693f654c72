"""The verdict in words that need no manual."""

from collections.abc import Sequence
from typing import Any

from evaluate.statistics import Estimate
from optimize.selection.evidence import Evidence
from optimize.selection.verdict import Verdict

_FRAME = "the answer frame"
_RIVALS = {
    "direct": "your prompt",
    "framed": "the answer frame alone",
    "incumbent": "the experience that you started from",
    "constant": "the commonest answer to each kind of request",
}
_REMEDIES = {
    "baseline cut off": "Raise prompt.max_tokens until your prompt's answers fit, and run again.",
    "baseline failed": "Put right what makes your prompt's calls fail, and run again.",
    "too few photos": "Run again with more photos.",
    "judge unreliable": "Name a stronger judge, and run again.",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def in_points(found: Estimate) -> str:
    if found.interval is None:
        return f"{100 * found.value:+.1f} points on {counted(found.groups, 'photo')}, too little data for an interval"
    low, high = found.interval
    return f"{100 * found.value:+.1f} points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}"


def as_json(verdict: Verdict, diagnosis: str = "") -> dict[str, Any]:
    """Returns the verdict as summary.json has it. The first of its sentences can stand alone, as a headline."""
    said = sentences(verdict)
    for_gains = {f"gain over {rival}": count for rival, count in verdict.more_for_gains().items()}
    for_safety = {f"{name} rows": count for name, count in verdict.more_for_safety().items()}
    return {
        "action": verdict.action,
        "reason": verdict.reason,
        "keeps": verdict.keeps,
        "gain": verdict.gain,
        "champion": verdict.champion,
        "cap": verdict.cap,
        **verdict.selected.as_json(),
        "frame": verdict.frame.as_json() if verdict.frame else None,
        "caveats": list(verdict.caveats),
        "more_images": for_gains | for_safety,
        "text": " ".join(said),
        "sentences": said,
        "advice": _with_next_step(verdict, diagnosis),
    }


def _with_next_step(verdict: Verdict, diagnosis: str) -> str:
    if verdict.cap:
        return f"{advice(verdict)} {_stopped_at(verdict.cap)}"
    if verdict.reason in ("no gain", "no better than a baseline"):
        return f"{advice(verdict)} {diagnosis}".strip()
    return advice(verdict)


def _stopped_at(cap: str) -> str:
    return f"Learning ended early, at {cap}. Raise it and run the same command, which goes on from the replies so far."


def advice(verdict: Verdict) -> str:
    if verdict.withheld:
        return f"Change nothing yet. {_REMEDIES[str(verdict.flaw)]}"
    if verdict.champion:
        return _advice_to_deploy(verdict)
    keep = f"Keep {_RIVALS[verdict.keeps]}"
    if verdict.incumbent_does_harm:
        keep += f", not {_RIVALS['incumbent']}, which does worse"
    if objection := _objection(verdict, keep):
        return f"Do not deploy it: {objection}"
    if verdict.cap:
        return f"{keep} for now."
    if verdict.reason == "incumbent stands":
        return f"{keep}: nothing is proven better."
    if verdict.reason == "no gain":
        return f"{keep}: nothing that was tried does better."
    if verdict.doubt or verdict.more_for_gains():
        return f"{keep} for now, and run again with more photos."
    return f"{keep}: any gain is too small to prove on a data set of a practical size."


def _advice_to_deploy(verdict: Verdict) -> str:
    if verdict.action == "deploy frame":
        deploy = "Deploy the answer frame: a new template around the instruction, which takes no extra call."
    else:
        deploy = f"Deploy {verdict.subject}."
    unsure = [name for name, safety in verdict.in_question.safety.items() if safety == "undetermined"]
    if unsure:
        return f"{deploy} A loss on the {_listed(unsure)} rows is neither shown nor ruled out, so watch them."
    return deploy


def _objection(verdict: Verdict, keep: str) -> str:
    """Gives a grave reason not to deploy, and what to do instead. It is "" for any other reason."""
    match verdict.reason:
        case "error limit":
            remedy = "Learn again with more photos, a stronger student or a higher abstain.max_error."
            return f"it is not shown to keep to your limit on the error. {keep}. {remedy}"
        case "harmed":
            return f"it harms {_harmed(verdict.selected)}. {keep}, and learn again with more such rows."
        case "fails":
            return f"its calls fail on too many rows. {keep}. predictions.jsonl has the errors."
        case "no better than a baseline":
            return f"a baseline that takes no model does as well. {keep}."
    return ""


def sentences(verdict: Verdict) -> list[str]:
    if verdict.withheld:
        return [f"No verdict: {verdict.withheld}", *verdict.caveats]
    evidence = verdict.in_question
    name = _name_of_the_contender(verdict)
    said = []
    if verdict.unmet_limit:
        said.append(verdict.unmet_limit)
    if fault := _grave(verdict.reason, evidence):
        said.append(f"{_capital(name)} {fault}.")
    said += _gains(verdict, evidence, name)
    said += _against_the_frame(verdict, evidence)
    if verdict.doubt:
        said.append(verdict.doubt)
    said += _safety(evidence)
    said += _shortcomings(evidence, name)
    said += verdict.caveats
    if verdict.cap:
        said.append(_stopped_at(verdict.cap))
    return said + _more_photos(verdict)


def _name_of_the_contender(verdict: Verdict) -> str:
    evidence = verdict.in_question
    if evidence is verdict.frame or verdict.only_a_frame:
        return _FRAME
    if verdict.subject == "the experience" and "incumbent" in evidence.over:
        return "the new experience"
    return verdict.subject


def _gains(verdict: Verdict, evidence: Evidence, name: str) -> list[str]:
    """States the leads over what the user has. The one that decides comes first."""
    said = []
    if "incumbent" in evidence.over:
        said.append(_lead(verdict, name, "incumbent", evidence))
    general = evidence.slices["general"]
    if general and evidence is verdict.frame and evidence.wins_on_general_rows:
        said.append(f"The answer frame is proven better than your prompt on clear instructions ({in_points(general)}).")
        said.append(f"On vague ones it does about as well ({in_points(evidence.over['direct'])}).")
    else:
        said.append(_lead(verdict, name, "direct", evidence))
    return said


def _against_the_frame(verdict: Verdict, evidence: Evidence) -> list[str]:
    """Compares the selected candidate with the frame alone, and says why the other one is not advised."""
    if not verdict.frame or verdict.only_a_frame:
        return []
    said = [_lead(verdict, verdict.subject, "framed", verdict.selected)]
    if evidence is verdict.frame and verdict.selected.obstacle == "harmed":
        said.append(f"{_capital(verdict.subject)} harms {_harmed(verdict.selected)}.")
    if evidence is verdict.selected and verdict.gain == "frame only":
        said.append(_why_not_the_frame(verdict, verdict.frame))
    return said


def _shortcomings(evidence: Evidence, name: str) -> list[str]:
    said = []
    if evidence.failures:
        rows = counted(evidence.failures, "row")
        said.append(f"{_capital(name)} fails on {rows} that your prompt answers. Each counts as a wrong answer.")
    for baseline, lead in evidence.baselines.items():
        if not lead.is_above(0.0):
            verb = "is" if lead.value <= 0 else "may be"
            said.append(f"{_capital(name)} {verb} no better than {_rival(baseline)} ({in_points(lead)}).")
    return said


def _more_photos(verdict: Verdict) -> list[str]:
    said = []
    for rival, count in verdict.more_for_gains().items():
        said.append(f"If the lead over {_rival(rival)} holds, about {count:,} more photos would prove it.")
    for name, count in verdict.more_for_safety().items():
        said.append(f"If the {name} rows go on like this, about {count:,} more photos would show them safe.")
    return said


def _lead(verdict: Verdict, name: str, rival: str, evidence: Evidence) -> str:
    lead = evidence.over[rival]
    if lead.is_above(0.0) and not verdict.doubt:
        claim = f"is proven better than {_rival(rival)}"
    elif lead.value > 0:
        claim = f"is ahead of {_rival(rival)}, but that may be chance"
    elif lead.is_below(0.0):
        claim = f"is worse than {_rival(rival)}"
    else:
        claim = f"shows no gain over {_rival(rival)}"
    subject = f"On vague instructions, {name}" if verdict.vague else _capital(name)
    return f"{subject} {claim} ({in_points(lead)})."


def _why_not_the_frame(verdict: Verdict, frame: Evidence) -> str:
    if verdict.frame_falls_short:
        return f"The answer frame alone {verdict.frame_falls_short}."
    if fault := _grave(frame.obstacle, frame):
        return f"The answer frame alone {fault}."
    rival = "incumbent" if frame.obstacle == "incumbent stands" else "direct"
    return _lead(verdict, _RIVALS["framed"], rival, frame)


def _safety(evidence: Evidence) -> list[str]:
    loss = f"a loss of more than {100 * evidence.tolerance:g} points"
    meanings = {
        "safe": f"safe, {loss} is ruled out",
        "harmed": "harmed",
        "undetermined": f"no harm is shown, but {loss} is not ruled out",
    }
    said = []
    for name, lead in evidence.slices.items():
        label = "General rows, whose instructions are clear" if name == "general" else f"{name} rows"
        if lead:
            said.append(f"{label}: {meanings[evidence.safety[name]]} ({in_points(lead)}).")
        else:
            said.append(f"{label}: there are none to test on, so a loss there would go unseen.")
    for name, lead in evidence.worse_than_incumbent.items():
        said.append(f"On the {name} rows it is worse than {_RIVALS['incumbent']} ({in_points(lead)}).")
    return said + [_about_field(name, leads) for name, leads in evidence.fields.items()]


def _about_field(name: str, leads: dict[str, Estimate]) -> str:
    for rival, lead in leads.items():
        if lead.is_below(0.0):
            return f"The field {name}: worse than {_rival(rival)} ({in_points(lead)})."
    finding = "proven better" if leads["direct"].is_above(0.0) else "no harm is shown"
    return f"The field {name}: {finding} ({in_points(leads['direct'])})."


def _harmed(evidence: Evidence) -> str:
    parts = [f"the field {name}" for name in evidence.harmed_fields]
    if evidence.harmed:
        parts.insert(0, f"the {_listed(evidence.harmed)} rows")
    return _listed(parts) if parts else ""


def _rival(name: str) -> str:
    return _RIVALS.get(name, f'the baseline "{name}"')


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _capital(text: str) -> str:
    """Capitalises only a leading article, so that a name such as `cot` keeps its spelling."""
    return "The " + text.removeprefix("the ") if text.startswith("the ") else text


def _grave(obstacle: str | None, evidence: Evidence) -> str:
    """Says what is wrong with a contender that more photos would not help. It is "" for any other."""
    return {
        "harmed": f"harms {_harmed(evidence)}",
        "fails": "fails on over a tenth of the rows",
        "no better than a baseline": "does no better than a baseline that takes no model",
    }.get(obstacle or "", "")
