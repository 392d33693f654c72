"""The gateway that every call of a run passes, which also stops a run that its model cannot serve. It needs no Ray."""

import sys
from collections.abc import Iterator, Sequence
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
from pipelines.cluster.watch import ReplyWatch
from pipelines.config.settings import Budget
from pipelines.report.terminal import Count, Progress

OPENING = "Reply with the word OK."


def opening_call(role: str, meter: MeteredModel, model: Model, with_image: bool) -> None:
    """Makes one call that holds nothing of the user's, and raises if the work would fail too.

    A reply that is refused or cut off may be this request's fault alone.
    """
    images = [Picture.of(Image.new("RGB", (64, 64), "white"))] if with_image else []
    (result,) = meter.complete([Request((Turn("user", OPENING, images),), max_tokens=16)], check=model)
    if isinstance(result, Failure) and result.kind in ("unavailable", "rejected", "unsupported"):
        if with_image and not result.retryable:
            remedy = f"If it takes no images, set {role}.images=false."
        else:
            remedy = "Check its name and base_url."
        raise UserError(f"The {role} failed its first call ({result.message}). {remedy}")


def list_models(role: str, endpoint: Endpoint) -> None:
    """Checks an endpoint whose every reply is dear by listing its models. That shows a wrong address or key."""
    import openai

    try:
        endpoint.client().with_options(max_retries=min(2, endpoint.retries)).models.with_raw_response.list()
    except openai.APIConnectionError as error:
        raise UserError(f"The {role}, {endpoint.label}, cannot be reached ({error}). Check its base_url.") from None
    except openai.APIStatusError as error:
        if error.status_code == 401 and "scope" not in error.response.text:  # a key may be barred from the list alone
            raise UserError(f"The {role}, {endpoint.label}, refused the key. Check its api_key_env.") from None


@dataclass(frozen=True, slots=True)
class Setup:
    """How a run uses its models."""

    served_as: dict[str, str]
    """For each role, the first role that has the same model."""
    cache_dir: Path
    budget: Budget
    refresh: bool | None
    """Whether earlier runs' replies are passed over. None means only while `ask_afresh` is on."""
    run: str
    planned_calls: int
    """The most calls that the first model will get."""
    known_weights: frozenset[str]
    """The roles whose model's identity pins its weights, and which run on this cluster."""


class Gateway:
    """The one place where calls are counted and cached, so that a cap holds across workers. Threads share it."""

    def open(self, models: dict[str, Model], setup: Setup) -> dict[str, ModelInfo]:
        """Puts a cache, a meter and a watch around the models, and calls none of them.

        `models` holds each model once, under its first role. The result has every role.
        """
        self._models = models
        self._setup = setup
        self._served_as = setup.served_as
        self._store = ReplyStore(setup.cache_dir, setup.run)
        self.cached = {role: CachedModel(model, self._store, bool(setup.refresh)) for role, model in models.items()}

        budget = setup.budget
        self._spending = SpendingCap(budget.tokens, budget.money) if budget.tokens or budget.money else None
        caps = {"student": budget.student_calls, "teacher": budget.teacher_calls}
        self._meters = {
            role: MeteredModel(self.cached[first], caps.get(role), self._spending, role)
            for role, first in setup.served_as.items()
        }
        self._watches = {role: self._watch_for(role) for role in setup.served_as}
        self._reached = ""
        """The key of the cap that last turned a call away."""
        self._at_work: list[str] = []
        """The role of each call that is under way."""
        return {role: meter.info() for role, meter in self._meters.items()}

    @property
    def _first_role(self) -> str:
        return next(iter(self._served_as))

    def _watch_for(self, role: str) -> ReplyWatch:
        return ReplyWatch(
            role,
            planned_calls=self._setup.planned_calls if role == self._first_role else None,
            stops=role not in self._setup.known_weights,
            forget=self.cached[self._served_as[role]].forget,
        )

    def ask_afresh(self, is_on: bool) -> None:
        """While this is on, earlier runs' replies do not count for models that may have changed behind their names."""
        if self._setup.refresh is None:
            for role in self.cached.keys() - self._setup.known_weights:
                self.cached[role].refresh = is_on

    def call_endpoints(self) -> None:
        """Calls each endpoint once, so that a wrong name, key or address shows before the work starts."""
        for role, model in self._models.items():
            meter = self._meters[role]
            if meter.cap == 0:
                continue
            if isinstance(model, HostedModel):
                # The teacher is shown photos only late in a run, so a text-only one has to show now.
                with_image = model.images and self._served_as.get("teacher") == role
                with suppress(CapReached):  # the work will say which cap is too low
                    opening_call(role, meter, model, with_image)
            elif isinstance(model, Endpoint):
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
        """Raises, after the work, if the first model has given no usable reply."""
        for watch in self._watches.values():
            watch.finish()

    def limit_student(self, calls: int | None, kept: int = 0) -> None:
        """Caps the student's calls, and holds back `kept` calls' worth of tokens and money."""
        self._meters["student"].cap = calls
        if self._spending:
            self._spending.reserved_calls = kept

    def calls_left(self) -> int:
        """Estimates how many more calls the first model can get under all caps."""
        return int(min(sys.maxsize, *self._left().values()))

    def _left(self) -> dict[str, float]:
        """Says how many calls of the first model each cap leaves, by the cap's key."""
        role = self._first_role
        left = {f"budget.{role}_calls": self._meters[role].calls_left()}
        if self._spending:
            left |= self._spending.calls_left()
        return left

    def tightest_cap(self, ran_short: bool) -> str:
        """Names the cap that has turned a call away, or else with `ran_short` the one that leaves the fewest calls."""
        if self._reached:
            return self._reached
        if not ran_short:
            return ""
        left = self._left()
        return min(left, key=lambda key: left[key])

    def tallies(self) -> dict[str, Tally]:
        return {role: meter.tally() for role, meter in self._meters.items()}

    def count(self) -> Count:
        """Counts the first model's calls, with those that their callers are still waiting for."""
        role = self._first_role
        done = self._meters[role].tally().cached + self._computed(role)
        at_work = self._at_work.copy()
        if at_work and all(self._served_as[one] != role for one in at_work):
            other = at_work[0]
            return Count(done, waiting_for=other, done_by_other=self._computed(self._served_as[other]))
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
        self.gateway = gateway
        self.executor = executor
        self.models: dict[str, Model] = {role: RoleModel(gateway, role, info) for role, info in infos.items()}

    @classmethod
    def in_this_process(cls, models: dict[str, Model], setup: Setup, undo: ExitStack) -> "ModelPool":
        gateway = Gateway()
        infos = gateway.open(models, setup)
        undo.callback(gateway.close)
        return cls(gateway, infos)

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Lets only pinned weights answer from earlier runs' replies, as the rows behind a verdict or a gate need."""
        self.gateway.ask_afresh(True)
        yield
        self.gateway.ask_afresh(False)
