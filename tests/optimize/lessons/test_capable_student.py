"""With a student that gets most rows right, the search skips the calls that cannot win anything."""

from dataclasses import replace

import pytest

from optimize.learning.search import Search
from optimize.strategies.composed import lessons_of
from tests.jargon import rows_of
from tests.scripted import problem_of, replying
from tests.shop import RULES, foreman, inspector, shop_student, sight, write_parts, write_shop

IDLE = "Look at the edges with care."


@pytest.mark.parametrize(("skill", "frames_race"), [("list", False), ("words", True)])
def test_the_frames_race_only_for_a_student_that_does_not_pick_from_the_list(tmp_path, skill, frames_race):
    rows = rows_of(write_shop(tmp_path))
    problem = problem_of(rows, shop_student(skill), replying('{"edits": []}'), frames=("Q: {instruction}\nA:",))
    findings = Search().learn(problem)
    assert any(one.kind == "frame" for one in findings.leaderboard.candidates) == frames_race
    assert len([lesson for lesson in lessons_of(findings.selected.strategy) if lesson.labels]) == 2


def asked_with(student, text):
    return [request for request in student.requests if text in request.turns[-1].text]


def test_a_rule_that_fixes_no_wrong_row_is_never_tried_on_the_right_ones(tmp_path):
    rows = rows_of(write_parts(tmp_path, photos=300))
    student = inspector(slips=0)
    teacher = replying(f'{{"edits": [{{"text": "{IDLE}"}}]}}')
    findings = Search().learn(problem_of(rows, student, teacher, frames=()))
    wrong = [row for row in rows if row.split != "test" and any(sight(int(row.id)) in rule for rule in RULES)]
    assert 0 < len(asked_with(student, IDLE)) <= len(wrong)
    assert [one["status"] for one in findings.details["lessons"] if one["text"] == IDLE] == ["wrong"]


def test_a_rule_with_too_few_wrong_rows_to_prove_it_takes_no_call(tmp_path):
    rows = rows_of(write_parts(tmp_path, photos=300))
    rusty = [replace(row, split="train") for row in rows if sight(int(row.id)) == "rust"][:4]
    right = [row for row in rows if sight(int(row.id)) in ("clean", "split", "dent")]
    student = inspector(slips=0)
    findings = Search().learn(problem_of(right + rusty, student, foreman(), frames=()))
    assert [one["status"] for one in findings.details["lessons"] if "rust" in one["text"]] == ["unproven"]
    assert not asked_with(student, "rust")
    assert not findings.details["left_untried"]
