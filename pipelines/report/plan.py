"""What a run will call, where the photos go, and what that costs, before any of it happens."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models import LocalModel, Model
from evaluate.models.endpoint import Endpoint
from evaluate.models.protocol import ModelInfo, Tariff, Usage
from evaluate.tasks.protocol import Task
from optimize.teacher.reflection import token_count
from pipelines.cluster.start import users_session_is_open
from pipelines.config.settings import RunSettings
from pipelines.report.terminal import say, show_facts

log = logging.getLogger("pipelines")

JUDGE_REPLY_TOKENS = 8
"""A judge replies with one word."""
_TEXT_TOKENS = 200
"""A guess for a prompt, between a bare question and one after examples."""
_PIXELS_PER_TOKEN = 750
"""About what OpenAI, Anthropic and the Qwen models count."""
_USUAL_SHARE_OF_REPLY = 0.25
"""Most replies take only a small part of the tokens that they may."""


@dataclass(frozen=True, slots=True)
class Load:
    """The most that one role is asked."""

    calls: int
    rows: Sequence[Sample]
    reply_tokens: int = 32
    likely: int | None = None
    """The calls that it mostly gets, where that is fewer."""
    text_tokens: int = 40
    """The tokens of a usual prompt, beside its rows' own words."""
    rows_per_call: int = 1


@dataclass(frozen=True, slots=True)
class _Cost:
    tokens: int
    money: float


def show_plan(
    settings: RunSettings, task: Task, facts: dict[str, str], models: dict[str, Model], loads: dict[str, Load]
) -> None:
    """Shows the facts, a line for each model, the costs and the caps.

    `loads` goes by role. A role without a load of its own has the one under "others".
    """
    load_of = {role: loads.get(role) or loads["others"] for role in models}
    lines = dict(facts)
    for role, model in models.items():
        with_calls = role in loads or role == "student" or isinstance(model, Endpoint)
        lines[role] = _model_line(model, load_of[role], with_calls, task, settings)
    lines |= _cost_lines(models, load_of)
    caps = [f"{name} {cap:,}" for name, cap in settings.budget if cap is not None]
    if caps:
        lines["caps"] = ", ".join(caps)
    show_facts("Plan", lines)

    all_rows = max((load.rows for load in loads.values()), key=len)
    if labelled := [row for row in all_rows if row.target is not None]:
        for warning in task.warnings(labelled):
            log.warning("%s", warning)
    if settings.dry_run:
        say("\nThis is a dry run: nothing is called.")


def where_it_runs(model: LocalModel, info: ModelInfo) -> str:
    device = model.device if ":" in model.device else info.identity["device"]
    return f"on {device} in {info.identity['precision']}"


def _model_line(model: Model, load: Load, with_calls: bool, task: Task, settings: RunSettings) -> str:
    line = getattr(model, "name", type(model).__name__)
    if isinstance(model, LocalModel):
        line += f", {_planned_device(model, settings)}"
    if with_calls:
        line += f", at most {load.calls:,} calls"
        if load.likely:
            line += f", likely {load.likely:,}"
    if isinstance(model, Endpoint):
        photos = _most_photos(model.info(), load, task)
        how_many = f"up to {photos:,}" if photos else "no"
        line += f"; text and {how_many} photos go to {model.host}"
    return line


def _planned_device(model: LocalModel, settings: RunSettings) -> str:
    """This loads no weights. Another node may have another processor, so there the replicas tell, when they start."""
    if settings.ray.address or users_session_is_open():
        return f"device={model.device} and precision={model.precision} on the cluster's nodes"
    try:
        return where_it_runs(model, model.model_copy().info())
    except UserError as error:
        if not settings.dry_run:
            raise
        return f"which cannot run here ({error})"  # a dry run may plan for another machine


def _most_photos(info: ModelInfo, load: Load, task: Task) -> int:
    """Counts the different photos that the model may be sent."""
    if not info.abilities.images:
        return 0
    photos = {image.name for row in load.rows for image in task.pictures(row)}
    return min(len(photos), load.calls * max(1, _most_images_of_a_row(info, load)))


def _most_images_of_a_row(info: ModelInfo, load: Load) -> int:
    if not info.abilities.images:
        return 0
    return max((len(row.images) for row in load.rows), default=0)


def _cost_lines(models: dict[str, Model], loads: dict[str, Load]) -> dict[str, str]:
    endpoints = {role: model for role, model in models.items() if isinstance(model, Endpoint)}
    unset_prices = [f"{role}.{key}" for role, one in endpoints.items() if not one.priced for key in one.price_keys]
    likely = [_likely_cost(endpoint, loads[role]) for role, endpoint in endpoints.items()]
    highest = [_highest_cost(endpoint, loads[role]) for role, endpoint in endpoints.items()]
    return {"likely cost": _total(likely, unset_prices), "cost at most": _total(highest, unset_prices)}


def _total(costs: list[_Cost], unset_prices: list[str]) -> str:
    tokens = sum(cost.tokens for cost in costs)
    if not tokens:
        return "nothing: no endpoint is used"
    if unset_prices:
        return f"about {tokens:,} tokens; for a price, set {', '.join(unset_prices)}"
    money = sum(cost.money for cost in costs)
    return f"about {tokens:,} tokens; {money:,.2f} at your prices"


def _highest_cost(endpoint: Model, load: Load) -> _Cost:
    info = endpoint.info()
    images = load.rows_per_call * _most_images_of_a_row(info, load)
    prompt_tokens = max(_TEXT_TOKENS, load.text_tokens) + images * info.tariff.image_tokens
    usage = Usage(prompt_tokens, load.reply_tokens + info.tariff.reasoning_tokens)
    return _Cost(load.calls * usage.tokens, load.calls * info.tariff.most_money(usage))


def _likely_cost(endpoint: Model, load: Load) -> _Cost:
    info = endpoint.info()
    longest_side = getattr(endpoint, "image_size", 0)
    row_tokens = [_image_tokens(row, info, longest_side) + _text_tokens(row) for row in load.rows]
    prompt_tokens = load.text_tokens + load.rows_per_call * statistics.fmean(row_tokens or [0])
    reply_tokens = _USUAL_SHARE_OF_REPLY * (load.reply_tokens + info.tariff.reasoning_tokens)
    usage = Usage(round(prompt_tokens), int(reply_tokens))
    calls = min(load.calls, load.likely or load.calls)
    return _Cost(calls * usage.tokens, calls * info.tariff.money(usage))


def _text_tokens(row: Sample) -> int:
    return token_count(" ".join([row.instruction, *(turn.text for turn in row.history)]))


def _image_tokens(row: Sample, info: ModelInfo, longest_side: int) -> float:
    """An image counts by the size at which it is sent, unless the user has set `image_tokens`."""
    if not info.abilities.images:
        return 0
    if info.tariff.image_tokens != Tariff().image_tokens:
        return info.tariff.image_tokens * len(row.all_images)
    pixels = 0.0
    for image in row.all_images:
        width, height = image.size
        scale = min(1, longest_side / max(1, width, height))
        pixels += width * height * scale**2
    return pixels / _PIXELS_PER_TOKEN
