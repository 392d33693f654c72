"""What a run will call, where the photos go, and what that costs, before any of it happens."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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

_TEXT_TOKENS = 200
"""A guess for a prompt, between a bare question and one after examples."""
_PIXELS_PER_TOKEN = 750
"""About what OpenAI, Anthropic and the Qwen models count."""


@dataclass(frozen=True, slots=True)
class Load:
    """The most that one role is asked."""

    calls: int
    rows: Sequence[Sample]
    reply_tokens: int = 32
    likely: int | None = None
    """The calls that it mostly gets, where that is fewer."""
    text_tokens: int = 40
    """In a usual prompt, beside its rows' own words."""
    rows_per_call: int = 1


def where_it_runs(model: LocalModel, info: ModelInfo) -> str:
    device = model.device if ":" in model.device else info.identity["device"]
    return f"on {device} in {info.identity['precision']}"


def _planned_device(model: LocalModel, settings: RunSettings) -> str:
    """Loads no weights. Another node may have another processor, so there the replicas tell, when they start."""
    if settings.ray.address or users_session_is_open():
        return f"device={model.device} and precision={model.precision} on the cluster's nodes"
    try:
        return where_it_runs(model, model.model_copy().info())
    except UserError as error:
        if not settings.dry_run:
            raise
        return f"which cannot run here ({error})"  # a dry run may plan for another machine


def _likely_usage(model: Model, load: Load) -> Usage:
    """Of one call. An image counts by its size, unless the user has set `image_tokens`. Most replies are short."""
    info, side = model.info(), getattr(model, "image_size", 0)

    def tokens(row: Sample) -> float:
        sizes = [image.size for image in row.all_images if info.abilities.images]
        pixels = sum(w * h * min(1, side / max(1, w, h)) ** 2 for w, h in sizes)
        by_size = info.tariff.image_tokens == Tariff().image_tokens
        images = pixels / _PIXELS_PER_TOKEN if by_size else info.tariff.image_tokens * len(sizes)
        return images + token_count(" ".join([row.instruction, *(turn.text for turn in row.history)]))

    prompt = load.text_tokens + load.rows_per_call * statistics.fmean([*map(tokens, load.rows)] or [0])
    return Usage(round(prompt), (load.reply_tokens + info.tariff.reasoning_tokens) // 4)


def show_plan(
    settings: RunSettings, task: Task, facts: dict[str, str], models: dict[str, Model], loads: dict[str, Load]
) -> None:
    """A role without a load of its own has that under "others"."""
    lines, unpriced, totals = {}, [], {"likely cost": np.zeros(2), "cost at most": np.zeros(2)}
    for role, model in models.items():
        load = loads.get(role) or loads["others"]
        lines[role] = getattr(model, "name", type(model).__name__)
        if isinstance(model, LocalModel):
            lines[role] += f", {_planned_device(model, settings)}"
        if role in (*loads, "student") or isinstance(model, Endpoint):
            lines[role] += f", at most {load.calls:,} calls" + (f", likely {load.likely:,}" if load.likely else "")
        if not isinstance(model, Endpoint):
            continue
        info = model.info()
        photos = len({image.name for row in load.rows for image in task.pictures(row)})
        per_call = max((len(row.images) for row in load.rows), default=0)
        if not info.abilities.images:
            photos = per_call = 0
        photos = min(photos, load.calls * max(1, per_call))
        lines[role] += f"; text and {f'up to {photos:,}' if photos else 'no'} photos go to {model.host}"
        prompt = max(_TEXT_TOKENS, load.text_tokens) + load.rows_per_call * per_call * info.tariff.image_tokens
        most = load.calls, Usage(prompt, load.reply_tokens + info.tariff.reasoning_tokens)
        likely = min(load.calls, load.likely or load.calls), _likely_usage(model, load)
        for name, (calls, usage), price in (
            ("likely cost", likely, info.tariff.money),
            ("cost at most", most, info.tariff.most_money),
        ):
            totals[name] += calls * np.array([usage.tokens, price(usage)])
        if not model.priced:
            unpriced += [f"{role}.{key}" for key in model.price_keys]
    for name, (tokens, money) in totals.items():
        priced = f"for a price, set {', '.join(unpriced)}" if unpriced else f"{money:,.2f} at your prices"
        lines[name] = f"about {tokens:,.0f} tokens; {priced}" if tokens else "nothing: no endpoint is used"
    caps = ", ".join(f"{name} {cap:,}" for name, cap in settings.budget if cap is not None)
    show_facts("Plan", facts | lines | ({"caps": caps} if caps else {}))
    labelled = [row for row in max((load.rows for load in loads.values()), key=len) if row.target is not None]
    for warning in task.warnings(labelled) if labelled else ():
        logging.getLogger("pipelines").warning("%s", warning)
    if settings.dry_run:
        say("\nThis is a dry run: nothing is called.")
