"""The verdict in words that need no manual."""

from collections.abc import Sequence
from typing import Any

from evaluate.statistics import Estimate
from optimize.selection.verdict import Evidence, Verdict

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
_AGAINST = {
    "error limit": "it is not shown to keep to your limit on the error. {keep}. Learn again with more photos, a "
    "stronger student or a higher abstain.max_error.",
    "harmed": "it harms {harmed}. {keep}, and learn again with more such rows.",
    "fails": "its calls fail on too many rows. {keep}. predictions.jsonl has the errors.",
    "no better than a baseline": "a baseline that takes no model does as well. {keep}.",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def in_points(found: Estimate) -> str:
    if found.interval is None:
        return f"{100 * found.value:+.1f} points on {counted(found.groups, 'photo')}, too little data for an interval"
    low, high = found.interval
    return f"{100 * found.value:+.1f} points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}"


def as_json(verdict: Verdict, diagnosis: str = "") -> dict[str, Any]:
    """For summary.json. The first of its sentences can stand alone, as a headline."""
    said = sentences(verdict)
    gains = {f"gain over {rival}": count for rival, count in verdict.more_for_gains().items()}
    return {
        **{name: getattr(verdict, name) for name in ("action", "reason", "keeps", "gain", "champion", "cap")},
        **verdict.selected.as_json(),
        "frame": verdict.frame.as_json() if verdict.frame else None,
        "caveats": list(verdict.caveats),
        "more_images": gains | {f"{name} rows": count for name, count in verdict.more_for_safety().items()},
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
        frame = "the answer frame: a new template around the instruction, which takes no extra call"
        deploy = f"Deploy {frame if verdict.action == 'deploy frame' else verdict.subject}."
        if unsure := [name for name, safety in verdict.in_question.safety.items() if safety == "undetermined"]:
            return f"{deploy} A loss on the {_listed(unsure)} rows is neither shown nor ruled out, so watch them."
        return deploy
    keep = f"Keep {_RIVALS['incumbent']}" if verdict.keeps == "incumbent" else "Keep your prompt"
    if verdict.incumbent_does_harm:
        keep += f", not {_RIVALS['incumbent']}, which does worse"
    if verdict.reason in _AGAINST:
        harmed = _harmed(verdict.selected)
        return "Do not deploy it: " + _AGAINST[str(verdict.reason)].format(keep=keep, harmed=harmed)
    if verdict.cap:
        return f"{keep} for now."
    if verdict.reason == "incumbent stands":
        return f"{keep}: nothing is proven better."
    if verdict.reason == "no gain":
        return f"{keep}: nothing that was tried does better."
    if verdict.doubt or verdict.more_for_gains():
        return f"{keep} for now, and run again with more photos."
    return f"{keep}: any gain is too small to prove on a data set of a practical size."


def sentences(verdict: Verdict) -> list[str]:
    if verdict.withheld:
        return [f"No verdict: {verdict.withheld}", *verdict.caveats]
    evidence = verdict.in_question
    name = _FRAME if evidence is verdict.frame or verdict.only_a_frame else verdict.subject
    if name == "the experience" and "incumbent" in evidence.over:
        name = "the new experience"
    said = _gains(verdict, evidence, name)
    if verdict.unmet_limit:
        said.insert(0, verdict.unmet_limit)
    if verdict.doubt:
        said.append(verdict.doubt)
    said += _safety(evidence)
    if evidence.failures:
        rows = counted(evidence.failures, "row")
        said.append(f"{_capital(name)} fails on {rows} that your prompt answers. Each counts as a wrong answer.")
    for baseline, lead in evidence.baselines.items():
        if not lead.is_above(0.0):
            verb = "is" if lead.value <= 0 else "may be"
            said.append(f"{_capital(name)} {verb} no better than {_rival(baseline)} ({in_points(lead)}).")
    said += [*verdict.caveats, *([_stopped_at(verdict.cap)] if verdict.cap else [])]
    for rival, count in verdict.more_for_gains().items():
        said.append(f"If the lead over {_rival(rival)} holds, about {count:,} more photos would prove it.")
    for slice_name, count in verdict.more_for_safety().items():
        said.append(f"If the {slice_name} rows go on like this, about {count:,} more photos would show them safe.")
    return said


def _gains(verdict: Verdict, evidence: Evidence, name: str) -> list[str]:
    """The lead that decides comes first."""
    said = [_lead(verdict, name, "direct", evidence)]
    general = evidence.slices["general"]
    if general and evidence is verdict.frame and evidence.wins_on_general_rows:
        said = [
            f"The answer frame is proven better than your prompt on clear instructions ({in_points(general)}).",
            f"On vague ones it does about as well ({in_points(evidence.over['direct'])}).",
        ]
    if "incumbent" in evidence.over:
        said.insert(0, _lead(verdict, name, "incumbent", evidence))
    if verdict.frame and not verdict.only_a_frame:
        said.append(_lead(verdict, verdict.subject, "framed", verdict.selected))
        if evidence is verdict.frame and verdict.selected.obstacle == "harmed":
            said.append(f"{_capital(verdict.subject)} harms {_harmed(verdict.selected)}.")
        if evidence is verdict.selected and verdict.gain == "frame only":
            said.append(_why_not_the_frame(verdict, verdict.frame))
    return [f"{_capital(name)} {fault}.", *said] if (fault := _grave(verdict.reason, evidence)) else said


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
    """A name such as `cot` keeps its spelling."""
    return "The " + text.removeprefix("the ") if text.startswith("the ") else text


def _grave(obstacle: str | None, evidence: Evidence) -> str:
    """What is said of a contender that more photos would not help, or ""."""
    return {
        "harmed": f"harms {_harmed(evidence)}",
        "fails": "fails on over a tenth of the rows",
        "no better than a baseline": "does no better than a baseline that takes no model",
    }.get(obstacle or "", "")
