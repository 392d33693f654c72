"""Runs many coroutines in step, so that code written for one row reaches the models in batches.

A coroutine does `await call(model, request)`. When every coroutine is waiting, their requests go to each model as
one list. There are no threads and no event loop, so the same input always gives the same batches.
"""

import types
from collections.abc import Coroutine, Generator, Iterable, Iterator
from typing import Any, TypeVar

from evaluate.models.protocol import Failure, Model, Reply, Request, Result

T = TypeVar("T")
Job = Coroutine[Any, Any, T]
_Calls = list[tuple[Model, Request]]


class CallFailed(Exception):
    """Raised inside a coroutine whose request gave no reply."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"{self.failure.kind}: {self.failure.message}"


@types.coroutine
def _wait(calls: _Calls) -> Generator[_Calls, list[Result], list[Result]]:
    return (yield calls)


async def call(model: Model, request: Request) -> Reply:
    """Waits for the model's reply to a request. Raises `CallFailed` if there is none."""
    (result,) = await _wait([(model, request)])
    if isinstance(result, Failure):
        raise CallFailed(result)
    return result


async def gather(jobs: Iterable[Job[T]]) -> list[T]:
    """Returns the jobs' results in order. Their calls are made side by side."""
    running = dict(enumerate(jobs))
    results: list[Any] = [None] * len(running)
    inbox: dict[int, list[Result] | None] = dict.fromkeys(running)
    try:
        while True:
            waiting: dict[int, _Calls] = {}
            for index, replies in inbox.items():
                try:
                    waiting[index] = running[index].send(replies)
                except StopIteration as done:
                    results[index] = done.value
            if not waiting:
                return results
            all_calls = [one for calls in waiting.values() for one in calls]
            arrived = iter(await _wait(all_calls))
            inbox = {index: [next(arrived) for _ in calls] for index, calls in waiting.items()}
    finally:
        for job in running.values():
            job.close()


def run(job: Job[T]) -> T:
    """Drive a coroutine to its end."""
    results: list[Result] | None = None
    try:
        while True:
            try:
                calls: _Calls = job.send(results)
            except StopIteration as done:
                value: T = done.value
                return value
            results = _complete(calls)
    finally:
        job.close()


def _complete(calls: _Calls) -> list[Result]:
    """Gives each model its requests as one list, and returns the results in the order of the calls."""
    models = {id(model): model for model, _ in calls}  # a model need not be hashable
    replies: dict[int, Iterator[Result]] = {}
    for key, model in models.items():
        requests = [request for asked, request in calls if asked is model]
        replies[key] = iter(model.complete(requests))
    return [next(replies[id(model)]) for model, _ in calls]
