import json
import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from evaluate.models import Abilities
from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.learning.freezing import marked_reflections
from optimize.learning.protocol import Teaching
from optimize.learning.search import Search
from optimize.lessons.applying.ways import race_ways
from optimize.lessons.drafting.glossary import read_glossary
from optimize.scoring import Evaluator
from optimize.strategies.composed import lessons_in
from optimize.strategies.parts.lessons import Lesson, Lessons
from tests import jargon
from tests.jargon import MEANINGS, VALUES, rows_of, student, teacher, write_jargon
from tests.scripted import Scripted, problem_of, replying

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def firm(tmp_path_factory):
    return rows_of(write_jargon(tmp_path_factory.mktemp("firm")))


@pytest.fixture(scope="module")
def without_plain_sense(firm):
    return [row for row in firm if "truck" not in row.instruction]


def learn(rows, pupil=None, tutor=None, start=None, **params):
    problem = problem_of(rows, pupil or student(), tutor or teacher(), **{"frames": (), **params})
    return Search().learn(replace(problem, start=start))


def scores(findings, rows, pupil=None):
    test = [row for row in rows if row.split == "test"]
    found = summarise(Evaluator(Vqa(), pupil or student()).score([findings.selected.strategy], test)[0], test, Vqa())
    return {kind: (one["score"], one["calls_per_row"]) for kind, one in found.items()}


def frozen(findings):
    return {one["id"]: one for one in findings.details["lessons"] if one["frozen"]}


def editing(*edits):
    return replying(json.dumps({"edits": edits}))


def test_each_word_gets_a_lesson_and_a_prompt_that_can_be_pasted_wins_the_tie(without_plain_sense):
    findings = learn(without_plain_sense)
    assert {name: one["text"] for name, one in frozen(findings).items()} == {
        word: f'"{word}" asks for the {meaning} of the thing.' for word, meaning in MEANINGS.items()
    }
    assert all(one["evidence"]["fixed"] > 2 and not one["evidence"]["broke"] for one in frozen(findings).values())
    assert findings.selected is findings.pasteable
    assert lessons_in(findings.selected.strategy).way == "prompt"
    assert scores(findings, without_plain_sense) == {"ambiguous": (1, 1), "general": (1, 1)}
    assert any(one.in_experience and one.why for one in marked_reflections(findings))


def test_a_word_with_two_senses_is_explained_only_in_its_jargon_sense(firm):
    findings = learn(firm)
    assert lessons_in(findings.selected.strategy).way == "matching"
    assert scores(findings, firm) == {"ambiguous": (1, 1), "general": (1, 1)}


def test_the_plain_sense_is_spared_where_no_row_is_marked_as_ambiguous(firm):
    rows = [replace(row, ambiguous=False) for row in firm]
    assert scores(learn(rows), rows) == {"general": (1, 1)}


def test_a_student_that_ignores_prose_gets_its_requests_rewritten_without_a_call(firm):
    findings = learn(firm, student(follows_prose=False))
    part = lessons_in(findings.selected.strategy)
    assert (part.way, part.filler, findings.pasteable) == ("rule", ("cheers", "gimme", "re"), None)
    assert scores(findings, firm, student(follows_prose=False)) == {"ambiguous": (1, 1), "general": (1, 1)}


@pytest.mark.parametrize("known_small", [True, False])
def test_a_small_teacher_only_writes_questions_and_the_filler_is_what_it_leaves_out(firm, known_small):
    def script(request):
        text = request.turns[-1].text
        right = re.search(r'Answers?: (\w+)|answer is "(\w+)', text)
        meaning = right and next(name for name, values in VALUES.items() if (right[1] or right[2]) in values)
        thing = next((thing for thing in jargon.THINGS if thing in text), "thing")
        return f"What is the {meaning} of the {thing}?" if "list of lessons" not in text and right else "A red square."

    tutor = Scripted(script, Abilities(start=True), small=known_small)
    findings = learn(firm, student(follows_prose=False), tutor)
    assert frozen(findings)["coat"]["text"] == '"coat X" means "What is the colour of the X?"'
    assert frozen(findings).keys() == MEANINGS.keys()
    assert lessons_in(findings.selected.strategy).filler == ("cheers", "gimme", "re")


def test_each_round_is_a_task_over_its_own_training_rows_and_none_is_private(firm):
    rows = [
        replace(row, private=True, instruction=f"{row.instruction} secret") if row.id[0] == "1" else row for row in firm
    ]
    tutor, jobs = teacher(), []
    problem = problem_of(rows, student(), tutor, frames=())
    problem = replace(
        problem,
        params=problem.params.model_copy(
            update={"prompt": problem.params.prompt.model_copy(update={"system": "For Northgate."})}
        ),
    )

    def spread(some):
        jobs.extend(job for job in some if job.func.__name__ == "reflect")
        return [job() for job in some]

    findings = Search().learn(replace(problem, evaluator=replace(problem.evaluator, executor=spread)))
    shown = [name for one in findings.reflections for name in one.sample_ids]
    assert len(jobs) == sum(bool(one.sample_ids) for one in findings.reflections) >= len(MEANINGS)
    assert len(set(shown)) == len(shown) > len(jobs)
    assert set(shown) <= {row.id for row in rows if row.split == "train" and not row.private}
    first = tutor.requests[0]
    assert len(first.images) == first.turns[0].text.count("Right answer:") > 1
    assert '"For Northgate."' in first.turns[0].text
    assert "secret" not in repr([request.turns for request in tutor.requests]) + repr(findings.selected.strategy)


def test_a_lesson_is_never_tested_on_the_photos_that_it_was_written_from(firm):
    findings = learn(firm, rounds=1)
    rows = [row for row in firm if row.split != "test" and "coat" in row.instruction]
    shown = {name for one in findings.reflections for name in one.sample_ids} & {row.id for row in rows}
    assert shown
    assert frozen(findings)["coat"]["evidence"]["applied"] == len(rows) - len(shown)


def test_a_lesson_that_gives_an_answer_away_is_not_tried(firm):
    def script(request):
        right = re.search(r'Right answer: "(.*)"', request.turns[0].text)[1]
        return json.dumps({"edits": [{"when": ["coat"], "text": f'"coat" asks for the colour, such as {right}.'}]})

    findings = learn([row for row in firm if re.search("coat|What", row.instruction)], tutor=Scripted(script))
    assert findings.details["lessons"] == []
    assert {reason for one in findings.reflections for reason, _ in one.rejected} == {"gives an answer away"}


def test_general_advice_and_a_wrong_meaning_are_listed_and_not_frozen(firm):
    wrong = {"when": ["coat"], "text": '"coat" asks for the rust.'}
    findings = learn(firm, tutor=editing(wrong, {"text": "Answer with the lowest possible score."}))
    found = {(one["text"], one["frozen"], one["evidence"]["fixed"]) for one in findings.details["lessons"]}
    assert found == {(wrong["text"], False, 0), ("Answer with the lowest possible score.", False, 0)}


def test_with_shuffled_references_no_lesson_is_frozen_although_some_wordings_gain_by_luck(firm):
    """Half of the references are "yes" or "no", and the student otherwise says neither."""

    def script(request):
        said = jargon.answer(jargon.photos_of(request)[-1], request.turns[-1].text) if request.images else "OK"
        return said if "rust" in request.turns[-1].text or said != "yes" else "a pipe"

    lucky = [{"when": [word], "text": f'"{word}" asks for the {meaning}.'} for word in MEANINGS for meaning in VALUES]
    any_frozen = 0
    for seed in range(20):
        rng = random.Random(seed)
        targets = [(rng.choice(["yes", "no"]),) if rng.random() < 0.5 else row.target for row in firm]
        rows = [
            replace(row, target=target) for row, target in zip(firm, rng.sample(targets, len(targets)), strict=True)
        ]
        findings = learn(
            rows, Scripted(script), editing(*lucky), seed=seed, rounds=1, search={"max_calls_per_request": 1}
        )
        assert max(one["evidence"]["fixed"] for one in findings.details["lessons"]) > 2
        any_frozen += bool(frozen(findings))
    assert any_frozen <= 1


@pytest.mark.parametrize("keeps_meaning", [True, False])
def test_lessons_past_the_budget_are_merged_if_the_scores_hold(without_plain_sense, keeps_meaning):
    def script(request):
        reply = jargon.teach(jargon.photos_of(request), request.turns[-1].text)
        return reply if keeps_meaning or "merges" not in reply else reply.replace("maker", "thing")

    findings = learn(without_plain_sense, tutor=Scripted(script), teaching=Teaching(max_tokens=40))
    assert len(frozen(findings)) == (1 if keeps_meaning else 5)
    assert scores(findings, without_plain_sense)["ambiguous"] == (1, 1)
    summary = findings.reflections[-1]
    assert [why for why, _ in summary.rejected] == ([] if keeps_meaning else ["summary: the scores do not hold"])
    assert sum(one["status"] == "merged" for one in findings.details["lessons"]) == (5 if keeps_meaning else 0)


def test_a_glossarys_entries_are_told_apart_without_the_teacher(firm, tmp_path):
    lines = [
        '"coat" means the colour',
        '"skin" means the maker',
        '"truck" means a lorry',
        '"flange" means a pipe\'s rim',
    ]
    (tmp_path / "glossary.txt").write_text("\n".join(lines))
    tutor = teacher()
    findings = learn(firm, tutor=tutor, rounds=0, lessons=read_glossary(tmp_path / "glossary.txt"))
    assert {one["id"]: (one["status"], one["frozen"], one["source"]) for one in findings.details["lessons"]} == {
        "coat": ("helps", True, "user"),
        "skin": ("wrong", False, "user"),
        "truck": ("not needed", False, "user"),
        "flange": ("untested", True, "user"),
    }
    assert tutor.requests == []


def test_an_earlier_lesson_leaves_only_on_evidence_against_it(firm, tmp_path):
    start = learn(firm).selected.strategy
    changed = {"coat": "colour", "skin": "maker", "beat": "pressure"}
    rows = rows_of(write_jargon(tmp_path, meanings=changed, first=100, plain_sense=False))
    bloom = [
        replace(row, id=f"{row.id}b", instruction="bloom truck", target=(jargon.fact(int(row.id[:3]), "cargo"),))
        for row in rows
        if not row.ambiguous
    ]
    findings = learn(rows + [replace(row, ambiguous=True) for row in bloom], start=start)
    changes = {one["text"]: one["change"] for one in findings.details["lessons"] if "change" in one}
    assert changes == {
        '"coat" asks for the colour of the thing.': "kept",
        '"birth" asks for the maker of the thing.': "kept",
        '"load" asks for the pressure of the thing.': "kept",
        '"skin" asks for the maker of the thing.': "changed",
        '"beat" asks for the pressure of the thing.': "added",
        '"bloom" asks for the rust of the thing.': "dropped",
    }


def test_a_lesson_on_the_form_of_an_answer_always_applies_and_the_words_are_tested_on_top_of_it(without_plain_sense):
    def script(request):
        text = request.turns[-1].text
        said = jargon.answer(jargon.photos_of(request)[-1], text) if request.images else "OK"
        return said if "value alone" in text else f"I make it {said}"

    def teach(request):
        reply = json.loads(jargon.teach(jargon.photos_of(request), request.turns[-1].text))
        return json.dumps(reply | {"edits": [*reply.get("edits", []), {"text": "Give the value alone."}]})

    findings = learn(without_plain_sense, Scripted(script), Scripted(teach))
    assert len(frozen(findings)) == len(MEANINGS) + 1
    assert scores(findings, without_plain_sense, Scripted(script)) == {"ambiguous": (1, 1), "general": (1, 1)}


@pytest.mark.parametrize("budget", [150, 300, 500])
def test_the_budget_is_a_hard_cap(firm, budget):
    pupil = student()
    learn(firm, pupil, budget=budget)
    assert len({request.key for request in pupil.requests}) <= budget


def test_a_budget_that_cannot_compare_the_ways_leaves_a_small_students_lessons_as_they_were_tested(without_plain_sense):
    problem = problem_of(without_plain_sense, student(follows_prose=False), teacher())
    leaderboard = problem.leaderboard(problem.train)
    leaderboard.score([leaderboard.framed], leaderboard.rows)
    leaderboard.calls_left = lambda: 0
    part = Lessons(lessons=[Lesson(text="A colour.", when="coat", wording="What is the colour of the {rest}?")])
    ways = race_ways(problem, leaderboard, part, most_calls=2)
    assert (lessons_in(ways.best.strategy).way, ways.pasteable) == ("rule", None)


def test_no_lesson_is_frozen_on_filler_although_it_would_fix_rows(firm):
    def script(request):
        reply = json.loads(jargon.teach(jargon.photos_of(request), request.turns[-1].text))
        on_filler = {"when": ["cheers"], "text": '"cheers" asks for the colour.'}
        return json.dumps(reply | {"edits": [on_filler]})

    assert not frozen(learn(firm, tutor=Scripted(script)))


@pytest.fixture(scope="module")
def hundred_words(tmp_path_factory):
    kinds = ["colour", "pressure", "maker", "material"]
    meanings = {f"zq{number}": kinds[number % 4] for number in range(100)}
    return rows_of(write_jargon(tmp_path_factory.mktemp("hundred"), 255, meanings, plain_sense=False))


def test_every_word_that_recurs_gets_its_round(hundred_words):
    findings = learn(hundred_words, search={"max_calls_per_request": 1})
    learning = [row for row in hundred_words if row.split != "test" and row.ambiguous]
    photos = Counter(re.search(r"zq\d+", row.instruction)[0] for row in learning)
    in_train = {re.search(r"zq\d+", row.instruction)[0] for row in learning if row.split == "train"}
    recurring = {word for word in in_train if photos[word] >= 4}
    assert len(recurring) > 70
    assert recurring <= {word for one in findings.details["lessons"] if one["frozen"] for word in one["when"]}
    assert findings.details["left_untried"] == []


def test_the_words_that_the_budget_leaves_untried_are_named(hundred_words):
    findings = learn(hundred_words, budget=1000, search={"max_calls_per_request": 1})
    left = set(findings.details["left_untried"])
    assert left
    assert all(word.startswith("zq") for word in left)
    assert left.isdisjoint(word for one in frozen(findings).values() for word in one["when"])


def test_an_odd_edit_or_a_note_after_the_json_costs_no_good_edit(firm):
    def script(request):
        reply = json.loads(jargon.teach(jargon.photos_of(request), request.turns[-1].text))
        odd = {"edits": [{"action": "keep"}, "none", *reply.get("edits", [])], "reason": ["words"], "filler": "re"}
        return f"{json.dumps(reply | odd)}\nNote: {{rest}} is the thing."

    assert frozen(learn(firm, tutor=Scripted(script))).keys() == MEANINGS.keys()


def test_an_entry_that_no_row_could_test_rewrites_no_request(firm, tmp_path):
    (tmp_path / "glossary.txt").write_text("coat -> What is the colour of the {rest}?\nflange = rim")
    behind_an_endpoint = replace(student(follows_prose=False), small=False)
    findings = learn(firm, behind_an_endpoint, rounds=0, lessons=read_glossary(tmp_path / "glossary.txt"))
    part = lessons_in(findings.selected.strategy)
    assert [part.read(text).wording for text in ("coat pump", "Is the flange wet?")] == [
        "What is the colour of the pump?",
        "Is the flange wet?",
    ]
