"""Whole runs on a scripted student whose true scores are known: the real method, gate, test and verdict.

An answer is right when a normal draw falls under the level of its request. Most of the draw belongs to the photo and
the row, and the rest to the request, so equal candidates disagree on about one row in six.
"""

import functools
import re
import zlib
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.models import Abilities, ModelInfo, Reply
from evaluate.tasks.protocol import Measure
from evaluate.tasks.vqa import Vqa
from optimize.learning.protocol import Hyperparameters, Problem, make_plan
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.selection.verdict import judge_test
from optimize.strategies.direct import Prompt
from tests.scripted import world_student

TOLERANCE = 0.02
_LABELLED = 9
"""Photos with a clear wording: enough for every kind of rewriter, and few enough for a quick search among them."""
_PHOTO, _ROW, _PHOTO_AND_PROMPT, _REQUEST = np.sqrt([0.3, 0.55, 0.05, 0.1]).tolist()
_NORMALS = (
    np.random.default_rng(0).permutation([NormalDist().inv_cdf((n + 0.5) / 2**16) for n in range(2**16)]).tolist()
)
_WORDING = re.compile(r"(What colour is|thingy|gimme hue of) item (\d+)(?:, as (\d+) has it)?")


@dataclass(frozen=True)
class Truth:
    """Every request scores 0.5, plus these."""

    rewrite: float = 0.0
    """For a vague row, once any rewriter has rewritten it."""
    frame: float = 0.0
    """For a vague row, in any frame that `frames` names."""
    frame_on_clear: float = 0.0
    frames: tuple[str, ...] = ("Short answer", "very brief", "one or two words", "Look closely")
    steady_on_clear: bool = False
    """Whether a clear row's answer changes only for a true gain or loss, and never by chance."""


class YesOrNo(Vqa):
    """VQA without the metrics that the run would not use, which would take most of its time."""

    async def measure(self, sample, prediction, helpers):
        return {"accuracy": Measure(float(prediction == "right"))}


class Student:
    """It counts each distinct request once, as the meter does."""

    def __init__(self, truth, seed):
        self.truth = truth
        self.seed = seed
        self.replies = {}

    def info(self):
        return ModelInfo({"name": "simulated"}, Abilities(logprob=True), always_logprob=True)

    def complete(self, requests):
        results = []
        for request in requests:
            texts = tuple(turn.text for turn in request.turns)
            if texts not in self.replies:
                self.replies[texts] = self._reply(texts)
            results.append(self.replies[texts])
        return results

    def _draw(self, *names):
        return _NORMALS[_mixed(zlib.crc32(repr((self.seed, names)).encode()))]

    def _reply(self, texts):
        asked = _WORDING.search(texts[-1])
        if not asked:
            return Reply("Monday,", logprob=-1.0)
        opening, number, rewriter = asked.groups()
        prompt = texts[-1].replace(asked[0], "")
        if "Rewrite" in prompt:
            return Reply(
                f"{opening} item {number}, as {zlib.crc32(repr((texts[:-1], prompt)).encode())} has it", logprob=-1.0
            )
        clear = opening == "What colour is"
        framed = any(words in prompt for words in self.truth.frames)
        level = 0.5
        if framed:
            level += self.truth.frame_on_clear if clear else self.truth.frame
        if rewriter and not clear:
            level += self.truth.rewrite
        request = () if clear and self.truth.steady_on_clear else (prompt, rewriter)
        draw = _PHOTO * self._draw(number) + _ROW * self._draw(number, opening)
        draw += _PHOTO_AND_PROMPT * self._draw(number, request) + _REQUEST * self._draw(number, opening, request)
        confidence = -1 + 0.1 * self._draw(texts, "confidence")
        return Reply("right" if draw < _threshold(level) else "wrong", logprob=confidence)


def _mixed(checksum):
    """Sixteen bits. A checksum is linear in its text, so like texts would otherwise give related draws."""
    return (checksum * 0x9E3779B97F4A7C15 % 2**64) >> 48


@functools.cache
def _threshold(level):
    return NormalDist().inv_cdf(min(1 - 1e-9, max(1e-9, level)))


@functools.cache
def rows_of(first, photos, split):
    """Each photo has two vague rows and a clear one."""
    rows = []
    for number in range(first, first + photos):
        shared = {"images": (Picture(b"%d" % number),), "target": ("right",), "group": str(number), "split": split}
        clear = f"What colour is item {number}?"
        rows.append(Sample(f"{number}-0", instruction=clear, **shared))
        for index, opening in enumerate(["thingy", "gimme hue of"], 1):
            vague = {
                "instruction": f"{opening} item {number}",
                "ambiguous": True,
                "clear": clear if number < _LABELLED else "",
            }
            rows.append(Sample(f"{number}-{index}", **vague, **shared))
    return rows


def problem_of(truth, photos, seed, method):
    """With the default settings and budget, and the default split of so many photos."""
    task = YesOrNo()
    student = Student(truth, seed)
    quarter = photos // 4
    params = Hyperparameters(prompt=Prompt(template=task.frames[0]), frames=task.frames[1:], seed=seed)
    train = rows_of(0, photos - 2 * quarter, "train")
    validation = rows_of(photos, quarter, "validation")
    plan = make_plan(method, params, task, train + validation + rows_of(2 * photos, quarter, "test"), None)

    def calls_left():
        return plan.learning_calls - len(student.replies)

    return Problem(params, Evaluator(task, student), world_student(), train, validation, calls_left)


def simulate(truth, photos, seed, tests=1, method=None):
    """The frozen candidate, and its verdict on each of so many fresh test sets."""
    method = method or Search()
    quarter = photos // 4
    verdicts = []
    problem = problem_of(truth, photos, seed, method)
    findings = method.learn(problem)
    for number in range(tests):
        rows = rows_of(2 * photos + number * quarter, quarter, "test")
        verdicts.append(verdict_on(rows, problem, findings))
    return findings.selected, verdicts


def verdict_on(rows, problem, findings):
    """The very candidate that the gate chose answers the test rows."""
    chosen = {
        "direct": findings.leaderboard.direct,
        "framed": findings.leaderboard.framed,
        "selected": findings.selected,
    }
    distinct = list(dict.fromkeys(chosen.values()))
    scored = dict(zip(distinct, problem.evaluator.score([one.strategy for one in distinct], rows), strict=True))
    return judge_test({name: scored[one] for name, one in chosen.items()}, rows, {}, "accuracy", TOLERANCE)
