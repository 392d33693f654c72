"""Finds out what a student can really do. An endpoint may reject an option, or ignore it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evaluate.errors import UserError
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Turn
from optimize.words import words

PROBES = 2


def probe(student: Model) -> frozenset[str]:
    """The names of its `Abilities`, in at most `PROBES` calls. A model that scores continuations is a local one."""
    claimed = student.info().abilities.names()
    if "continuations" in claimed:
        return claimed
    turns = (Turn("user", "Write the days of the week, from Monday, with commas between them."),)
    requests = {"logprob": Request(turns, 4, logprob=True), "start": Request(turns, 4, start="Monday, Tuesday,")}
    requests = {name: request for name, request in requests.items() if name in claimed}
    found = set(claimed) - set(requests)
    for name, result in zip(requests, student.complete(list(requests.values())), strict=True):
        if isinstance(result, Failure) and result.retryable:
            raise UserError(f"The student gives no reply ({result.message}). Put that right; the same command resumes.")
        if isinstance(result, Reply) and (name == "logprob" or words(result.text)[:1] == ["wednesday"]):
            found.add(name)
    return frozenset(found)


@dataclass(frozen=True, slots=True)
class WithConfidence:
    """Asks for every reply's confidence, so that candidates with and without a use for it share their calls."""

    model: Model

    def info(self) -> ModelInfo:
        return replace(self.model.info(), always_logprob=True)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return self.model.complete([replace(request, logprob=True) for request in requests])
