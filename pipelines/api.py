"""`optimize` and `evaluate` as Python calls. Hydra, Ray and MLflow are imported only when one is made."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipelines.config.compose import Config
    from pipelines.report.ending import Result

Rows = str | os.PathLike[str] | Iterable[Any] | None


def optimize(rows: Rows = None, **keys: Any) -> "Result":
    """Learn an experience, select it on held-out rows, test it once, and freeze it.

    `rows` is a path, a list of dicts, a DataFrame or a Hugging Face data set; by default, the built-in set. `keys` are
    those of `visual-o1 optimize --help`, nested as dicts. A model, a task, a strategy or an experience may be an
    object, and `metric` a function of a row and a prediction. What the user can put right raises `UserError`.

        result = optimize(rows, student=model, teacher=model, search={"portable": True}, output_dir="run")
    """
    from pipelines.jobs.optimization import Optimization
    from pipelines.report.terminal import showing_logs

    with showing_logs():
        return Optimization(*_configured("optimize", rows, keys)).run()


def evaluate(rows: Rows = None, **keys: Any) -> "Result":
    """Score and compare strategies, experiences, adapters or files of predictions, all on the same rows.

    The arguments are as for `optimize`, with the keys of `visual-o1 evaluate --help`.

        evaluate(rows, student=model, experience=result.experience, strategies=["direct"]).summary
    """
    from pipelines.jobs.evaluation import Evaluation
    from pipelines.report.terminal import showing_logs

    with showing_logs():
        return Evaluation(*_configured("evaluate", rows, keys)).run()


def _configured(command: str, rows: Rows, keys: dict[str, Any]) -> "tuple[Config, Iterable[Any] | None]":
    from pipelines.config.compose import from_arguments

    if isinstance(rows, str | os.PathLike):
        return from_arguments(command, keys | {"data.path": rows}), None
    return from_arguments(command, keys), rows
