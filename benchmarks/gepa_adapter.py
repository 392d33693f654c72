"""GEPA, with its default settings, on our student, teacher and rows."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import gepa
from gepa.core.adapter import EvaluationBatch
from gepa.image import Image

from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.models import Reply, Request, Turn
from optimize.learning.protocol import Problem
from optimize.prompts import placeholders
from optimize.strategies.direct import Direct, Prompt

_MINIBATCH = 3
_MOST_STEPS = 200
"""A prompt that gets every training row right takes no more calls and no reflection, so nothing else would end it."""
_REPLY_TOKENS = 2000
_SMALL_REPLY_TOKENS = 96
"""A small teacher runs on to any limit."""


class _Adapter:
    propose_new_texts = None

    def __init__(self, problem: Problem, start: Prompt) -> None:
        self.problem = problem
        self.start = start
        self.errors: list[Exception] = []
        self.reflections = 0

    def strategy(self, candidate: Mapping[str, str]) -> Direct:
        """A proposal that loses the placeholder would lose the question, so it goes before the starting prompt."""
        text = candidate["prompt"]
        template = text if "instruction" in placeholders(text) else f"{text}\n{self.start.template}"
        return Direct(prompt=self.start.model_copy(update={"template": template}))

    def evaluate(self, batch: list[Sample], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        (found,) = self.problem.evaluator.score([self.strategy(candidate)], batch)
        outcomes = [found[row.id] for row in batch]
        self.errors += [RuntimeError(outcome.failure) for outcome in outcomes if outcome.failure]
        scores = [outcome.score(self.problem.evaluator.task.metric) or 0.0 for outcome in outcomes]
        return EvaluationBatch([outcome.prediction for outcome in outcomes], scores, batch if capture_traces else None)

    def make_reflective_dataset(self, candidate: dict[str, str], batch: Any, components: Sequence[str]) -> Any:
        sees = self.problem.teacher.info().abilities.images
        records = [
            {
                **({"Image": Image(path=row.images[0].name)} if sees else {}),
                "Input": row.instruction,
                "Response": answer,
                "Feedback": self._feedback(row, score),
            }
            for row, answer, score in zip(batch.trajectories, batch.outputs, batch.scores, strict=True)
        ]
        return dict.fromkeys(components, records)

    def _feedback(self, row: Sample, score: float) -> str:
        feedback = f"The right answer is {self.problem.evaluator.task.reference(row)}. Score: {score:.1f}."
        return f"{feedback} The user meant: {row.clear}" if row.clear else feedback

    def reflect(self, prompt: Any) -> str:
        self.reflections += 1
        try:
            text, *images = [{"text": prompt}] if isinstance(prompt, str) else prompt[0]["content"]
            pictures = tuple(Picture.of(base64.b64decode(one["image_url"]["url"].partition(",")[2])) for one in images)
            room = _SMALL_REPLY_TOKENS if self.problem.teacher.info().small else _REPLY_TOKENS
            request = Request((Turn("user", text["text"], pictures),), room, 0.7, self.reflections)
            (reply,) = self.problem.teacher.complete([request])
            if not isinstance(reply, Reply):
                raise RuntimeError(reply)
        except Exception as error:  # GEPA would log it and go on
            self.errors.append(error)
            raise
        return reply.text

    def log(self, message: str) -> None:
        """GEPA's running commentary is not wanted."""


def optimise(problem: Problem, start: Prompt, reflections: int) -> Direct:
    """Calls are counted as the search's are, each distinct request once. It stops when another step might not fit."""
    adapter = _Adapter(problem, start)
    last_step = 2 * _MINIBATCH + len(problem.validation)

    def is_done(state: Any) -> bool:
        return problem.calls_left() < last_step or adapter.reflections >= reflections or state.i >= _MOST_STEPS

    result = gepa.optimize(
        {"prompt": start.template},
        problem.train,
        problem.validation,
        adapter=adapter,
        reflection_lm=adapter.reflect,
        reflection_minibatch_size=_MINIBATCH,
        stop_callbacks=is_done,
        logger=adapter,
        seed=problem.params.seed,
    )
    if adapter.errors:
        raise adapter.errors[0]
    print(f"  GEPA: {adapter.reflections} reflections, {len(result.candidates)} candidates, {result.best_candidate}")
    return adapter.strategy(result.best_candidate)
