"""Names the cause that the wrong rows show, and the next thing to try. It says nothing that they do not show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaluate.data.sample import Sample
from evaluate.mistakes import NO_ANSWER, Graded, by_kind, graded, labels_of, mistakes
from evaluate.results import Outcomes
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import label_of

_NEARLY_ALL = 0.8
_FEWEST_WRONG = 5
"""Fewer wrong rows show no cause."""


@dataclass(frozen=True, slots=True)
class Tried:
    """What the run did about the mistakes."""

    labels: bool = False
    """Whether it looked for the users' labels."""
    classifier: bool = False
    """Whether the student allowed a classifier."""
    teacher: bool = False
    capable_teacher: bool = False


def diagnosis(answers: Sequence[Graded], tried: Tried) -> str:
    """Returns the cause and the next step, or "" where there are too few mistakes or no references."""
    answers = [answer for answer in answers if answer.wanted]
    wrong = [answer for answer in answers if answer.is_wrong]
    if _has_one_reference(answers):
        commonest = Counter(answer.wanted for answer in answers).most_common(1)[0][0]
        remedy = "Add rows with other answers, or use metric=macro_f1."
        return f'Nearly all rows want "{commonest}", which is hard to beat. {remedy}'
    if len(wrong) < _FEWEST_WRONG:
        return ""
    if sum(answer.said == NO_ANSWER for answer in wrong) > len(wrong) / 2:
        return "Most wrong rows got no answer that could be read. See the replies in the report, and the warnings."
    own_words = _in_own_words(answers)
    if len(own_words) > len(wrong) / 2:
        return f"The model answers in other words than your labels, {_example(own_words)}. {_for_labels(tried)}"
    said, count = Counter(label_of(answer.said) for answer in answers).most_common(1)[0]
    if count >= _NEARLY_ALL * len(answers):
        return f'The model says "{said}" to nearly all rows. Check that it gets the photos, or try a stronger one.'
    if len({label_of(answer.wanted) for answer in wrong}) >= _NEARLY_ALL * len(wrong):
        return (
            f"The wrong rows nearly all want different answers, so there are no labels to learn. "
            f"If such answers are right in other words, use metric=judge. Otherwise {_for_the_rest(tried)}"
        )
    wrong_by_kind = by_kind(wrong)
    if len(by_kind(answers)) == 1:
        return f"No single cause stands out. Next, {_for_the_rest(tried)}"
    worst = max(wrong_by_kind, key=lambda kind: len(wrong_by_kind[kind]))
    return f"The kind with the most wrong rows is {worst}. Next, {_for_the_rest(tried)}"


def _has_one_reference(answers: Sequence[Graded]) -> bool:
    counts = Counter(label_of(answer.wanted) for answer in answers)
    return len(answers) >= 2 * _FEWEST_WRONG and max(counts.values()) >= _NEARLY_ALL * len(answers)


def _in_own_words(answers: Sequence[Graded]) -> list[Graded]:
    """Returns the wrong answers that are none of their kind's labels, where it has any."""
    found = []
    for of_one_kind in by_kind(answers).values():
        if labels := labels_of(of_one_kind):
            found += [one for one in of_one_kind if one.is_wrong and label_of(one.said) not in labels]
    return found


def _example(wrong: Sequence[Graded]) -> str:
    (said, wanted), _ = Counter((answer.said, answer.wanted) for answer in wrong).most_common(1)[0]
    return f'such as "{said}" where you want "{wanted}"'


def _for_labels(tried: Tried) -> str:
    if not tried.labels:
        return "It has not been told them. Run optimize with method=search, which learns them."
    if not tried.classifier:
        return "No list or map is proven to help. Try more rows, or a local student, which allows a classifier."
    return "No list, map or classifier was proven to help. Try more rows for each label, or a stronger student."


def _for_the_rest(tried: Tried) -> str:
    if not tried.teacher:
        return "run optimize with a teacher and rounds above zero, since no teacher has looked for a rule."
    if not tried.capable_teacher:
        return "try a stronger student, or a capable teacher, since this one cannot write rules."
    return "try a stronger student, or write the rule that you see in those rows into a file for lessons=."


def what_goes_wrong(
    task: Task, rows: Sequence[Sample], ours: Outcomes, direct: Outcomes, kinds: dict[str, str], tried: Tried
) -> dict[str, Any]:
    """Returns `mistakes` and `diagnosis` for summary.json. `direct` are the outcomes of the user's prompt, if any."""
    answers = graded(task, rows, ours, kinds)
    found = mistakes(answers, graded(task, rows, direct, kinds))
    if not task.answers_in_text:  # a mask or a route has no words to compare
        return {"mistakes": [entry | {"commonest": []} for entry in found], "diagnosis": ""}
    return {"mistakes": found, "diagnosis": diagnosis(answers, tried)}
