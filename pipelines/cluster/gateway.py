"""The gateway that every call of a run passes, which also stops a run that its model cannot serve. It needs no Ray."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from evaluate.data.images import Picture
from evaluate.errors import CapReached, UserError
from evaluate.models import HostedModel
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.endpoint import Endpoint
from evaluate.models.meter import MeteredModel, SpendingCap, Tally
from evaluate.models.protocol import Failure, Model, ModelInfo, Request, Result, Turn, under_way
from optimize.scoring import Executor, in_turn
from pipelines.config.settings import Budget
from pipelines.report.terminal import Count, Progress

log = logging.getLogger(__name__)
OPENING = "Reply with the word OK."
_PROBE_TOKENS, _ANSWER_TOKENS = 4, 64
"""A probe of what a model can do asks for at most the first, and a thought that may be cut off for over the second."""
_PATIENCE, _TEACHER_PATIENCE, _FEWEST = 24, 12, 3


def opening_call(role: str, meter: MeteredModel, model: Model, with_image: bool) -> None:
    """Raises if the work would fail too. It holds nothing of the user's.

    A reply that is refused or cut off may be this request's fault alone.
    """
    images = [Picture.of(Image.new("RGB", (64, 64), "white"))] if with_image else []
    (result,) = meter.complete([Request((Turn("user", OPENING, images),), max_tokens=16)], check=model)
    if isinstance(result, Failure) and result.kind in ("unavailable", "rejected", "unsupported"):
        text_only = with_image and not result.retryable
        remedy = f"If it takes no images, set {role}.images=false." if text_only else "Check its name and base_url."
        raise UserError(f"The {role} failed its first call ({result.message}). {remedy}")


def list_models(role: str, endpoint: Endpoint) -> None:
    """For an endpoint whose every reply is dear. Listing its models shows a wrong address or key, and little else."""
    import openai

    try:
        endpoint.client().with_options(max_retries=min(2, endpoint.retries)).models.with_raw_response.list()
    except openai.APIConnectionError as error:
        raise UserError(f"The {role}, {endpoint.label}, cannot be reached ({error}). Check its base_url.") from None
    except openai.APIStatusError as error:
        if error.status_code == 401 and "scope" not in error.response.text:  # a key may be barred from the list alone
            raise UserError(f"The {role}, {endpoint.label}, refused the key. Check its api_key_env.") from None


class ReplyWatch:
    """Notices that a role has not given one usable reply. A single one, to any prompt, ends the watch.

    A wordy prompt may come before a terse one, so answers that are cut off stop the run only once they are a quarter
    of the `planned_calls`. Unless `stops`, there is a warning at the end instead. Replies that stop a run go to
    `forget`, so that they do not outlive the fix.
    """

    def __init__(self, role: str, planned_calls: int | None, stops: bool, forget: Callable[[list[str]], None]) -> None:
        self._role, self._planned, self._stops, self._forget = role, planned_calls, stops, forget
        self._lock = threading.Lock()
        self._has_usable = False
        self._empty: dict[str, str] = {}
        self._cut_off: dict[str, int] = {}

    def note(self, requests: Sequence[Request], results: Sequence[Result]) -> None:
        with self._lock:
            for request, result in zip(requests, results, strict=True):
                if self._has_usable or (request.max_tokens <= _PROBE_TOKENS and not request.images):
                    continue
                if isinstance(result, Failure):
                    self._empty |= {request.key: result.message} if result.kind == "malformed" else {}
                elif not (result.text.strip() or result.scores or result.features):
                    self._empty[request.key] = ""
                elif result.finish == "length" and not request.start and self._role != "judge":  # one word is enough
                    self._cut_off[request.key] = request.max_tokens
                else:
                    self._has_usable = True
            if self._stops and not self._has_usable and self._is_enough():
                self._stop()

    def finish(self) -> None:
        """At the end of the work, which may have been too short for `note` to judge."""
        if self._has_usable or len(self._empty) + len(self._cut_off) < _FEWEST:
            return
        if self._stops and self._planned is not None:
            self._stop()
        log.warning("%s", self._cause())

    def _stop(self) -> None:
        self._forget([*self._empty, *self._cut_off])
        raise UserError(self._cause())

    def _is_enough(self) -> bool:
        if self._role == "teacher":
            return len(self._empty) + len(self._cut_off) >= _TEACHER_PATIENCE
        answers = sum(limit <= _ANSWER_TOKENS for limit in self._cut_off.values())
        too_many_answers = self._planned is not None and answers >= max(_PATIENCE, self._planned / 4)
        return too_many_answers or (len(self._empty) >= _PATIENCE and not self._cut_off)

    def _cause(self) -> str:
        role, count = self._role, len(self._empty) + len(self._cut_off)
        thinking = f"If it thinks first, raise {role}.reasoning_tokens, or set {role}.reasoning_effort=none."
        if len(self._cut_off) > len(self._empty):
            limit = min(self._cut_off.values())
            remedy = "Choose a teacher that keeps to its instructions."
            if role != "teacher":
                remedy = "Raise prompt.max_tokens, or ask for a short answer in prompt.template."
            return f"All {count} replies of the {role} were cut off, at {limit} tokens or more. {remedy} {thinking}"
        if said := next(filter(None, self._empty.values()), ""):
            return f"All {count} replies of the {role} were empty: {said}."
        return f"All {count} replies of the {role} were empty. Check the server's chat template. {thinking}"


@dataclass(frozen=True, slots=True)
class Setup:
    """How a run uses its models."""

    served_as: dict[str, str]
    """For each role, the first role that has the same model."""
    cache_dir: Path
    budget: Budget
    refresh: bool | None
    """Whether earlier runs' replies are passed over: always, never, or by default only for `ask_afresh`."""
    run: str
    planned_calls: int
    """The most that the first model will get."""
    known_weights: frozenset[str]
    """The roles whose model's identity pins its weights, and which run on this cluster."""


class Gateway:
    """The one place where calls are counted and cached, so that a cap holds across workers. Threads share it."""

    def open(self, models: dict[str, Model], setup: Setup) -> dict[str, ModelInfo]:
        """`models` holds each model once, under its first role. Calls none of them."""
        self._store, budget = ReplyStore(setup.cache_dir, setup.run), setup.budget
        self.cached = {role: CachedModel(model, self._store, bool(setup.refresh)) for role, model in models.items()}
        self._spending = SpendingCap(budget.tokens, budget.money) if budget.tokens or budget.money else None
        caps = {"student": budget.student_calls, "teacher": budget.teacher_calls}
        self._meters = {
            role: MeteredModel(self.cached[first], caps.get(role), self._spending, role)
            for role, first in setup.served_as.items()
        }
        self._models, self._served_as, self._setup, self._reached = models, setup.served_as, setup, ""
        self._at_work: list[str] = []
        """The role of each call that is under way."""
        self._watches: dict[str, ReplyWatch] = {}
        for role, first in setup.served_as.items():
            planned = None if self._watches else setup.planned_calls
            self._watches[role] = ReplyWatch(role, planned, role not in setup.known_weights, self.cached[first].forget)
        return {role: meter.info() for role, meter in self._meters.items()}

    def ask_afresh(self, is_on: bool) -> None:
        """Of the models that may have changed behind their names."""
        if self._setup.refresh is None:
            for role in self.cached.keys() - self._setup.known_weights:
                self.cached[role].refresh = is_on

    def call_endpoints(self) -> None:
        """Each one once, so that a wrong name, key or address shows before the work starts."""
        for role, model in self._models.items():
            meter = self._meters[role]
            if isinstance(model, HostedModel) and meter.cap != 0:
                with suppress(CapReached):  # the work will say which cap is too low
                    # The teacher is shown photos only late in a run, so a text-only one has to show now.
                    opening_call(role, meter, model, model.images and self._served_as.get("teacher") == role)
            elif isinstance(model, Endpoint) and meter.cap != 0:
                list_models(role, model)
        for meter in self._meters.values():  # a first call may have shown that a model thinks
            meter.tariff = meter.info().tariff

    def complete(self, role: str, requests: Sequence[Request]) -> list[Result]:
        self._at_work.append(role)
        try:
            results = self._meters[role].complete(requests)
        except CapReached as error:
            self._reached = error.args[0]
            raise
        finally:
            self._at_work.remove(role)
        self._watches[role].note(requests, results)
        return results

    def check_replies(self) -> None:
        """After the work. Raises if the first model has given no usable reply."""
        for watch in self._watches.values():
            watch.finish()

    def limit_student(self, calls: int | None, kept: int = 0) -> None:
        """`kept` calls' worth of tokens and money is held back."""
        self._meters["student"].cap = calls
        if self._spending:
            self._spending.reserved_calls = kept

    def calls_left(self) -> int:
        """For the first model, under all caps."""
        return int(min(sys.maxsize, *self._left().values()))

    def _left(self) -> dict[str, float]:
        role, meter = next(iter(self._meters.items()))
        return {f"budget.{role}_calls": meter.calls_left()} | (self._spending.calls_left() if self._spending else {})

    def tightest_cap(self, ran_short: bool) -> str:
        """The key of the cap that has turned a call away, or with `ran_short`, that leaves the fewest."""
        left = self._left()
        return self._reached or min(left, key=left.__getitem__) * ran_short

    def tallies(self) -> dict[str, Tally]:
        return {role: meter.tally() for role, meter in self._meters.items()}

    def count(self) -> Count:
        """The first model's calls, with those that their callers are still waiting for."""
        role, meter = next(iter(self._meters.items()))
        done, at_work = meter.tally().cached + self._computed(role), self._at_work.copy()
        if at_work and all(self._served_as[one] != role for one in at_work):
            return Count(done, at_work[0], self._computed(self._served_as[at_work[0]]))
        return Count(done)

    def _computed(self, role: str) -> float:
        return self.cached[role].computed + under_way(self._models[role])

    def close(self) -> None:
        for model in self.cached.values():
            model.close()
        self._store.close()


@dataclass(frozen=True, slots=True)
class RoleModel:
    """One role's model, for the driver and for tasks."""

    gateway: Gateway
    role: str
    known: ModelInfo

    def info(self) -> ModelInfo:
        return self.known

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return self.gateway.complete(self.role, list(requests))


class ModelPool:
    """A run's models by role, and their gateway, which may be in another process."""

    progress: Progress

    def __init__(self, gateway: Gateway, infos: dict[str, ModelInfo], executor: Executor = in_turn) -> None:
        self.gateway, self.executor = gateway, executor
        self.models: dict[str, Model] = {role: RoleModel(gateway, role, info) for role, info in infos.items()}

    @classmethod
    def in_this_process(cls, models: dict[str, Model], setup: Setup, undo: ExitStack) -> "ModelPool":
        infos = (gateway := Gateway()).open(models, setup)
        undo.callback(gateway.close)
        return cls(gateway, infos)

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Around the rows behind a verdict or a gate: only pinned weights answer from an earlier run's replies."""
        self.gateway.ask_afresh(True)
        yield
        self.gateway.ask_afresh(False)
