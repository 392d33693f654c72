"""`optimize` and `evaluate` as Python calls. Hydra, Ray and MLflow are imported only when one is made."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipelines.evaluate import Evaluation
    from pipelines.optimize import Optimization
    from pipelines.report.ending import RunResult

Rows = str | os.PathLike[str] | Iterable[Any] | None


def optimize(rows: Rows = None, **keys: Any) -> "RunResult":
    """Learn an experience, select it on held-out rows, test it once, and freeze it.

    `rows` is a path, a list of dicts, a DataFrame or a Hugging Face data set; by default, the built-in set. `keys` are
    those of `visual-o1 optimize --help`, nested as dicts. A model, a task, a strategy or an experience may be an
    object, and `metric` a function of a row and a prediction. What the user can put right raises `UserError`.

        result = optimize(rows, student=model, teacher=model, search={"portable": True}, output_dir="run")
    """
    from pipelines.optimize import Optimization

    return _run(Optimization, "optimize", rows, keys)


def evaluate(rows: Rows = None, **keys: Any) -> "RunResult":
    """Score and compare strategies, experiences, adapters or files of predictions, all on the same rows.

    The arguments are as for `optimize`, with the keys of `visual-o1 evaluate --help`.

        evaluate(rows, student=model, experience=result.experience, strategies=["direct"]).summary
    """
    from pipelines.evaluate import Evaluation

    return _run(Evaluation, "evaluate", rows, keys)


def _run(job: "type[Optimization | Evaluation]", command: str, rows: Rows, keys: dict[str, Any]) -> "RunResult":
    from pipelines.config.compose import from_arguments
    from pipelines.report.terminal import showing_logs

    if isinstance(rows, str | os.PathLike):
        keys = keys | {"data.path": rows}
        rows = None
    with showing_logs():
        config = from_arguments(command, keys)
        return job(config, rows).run()
