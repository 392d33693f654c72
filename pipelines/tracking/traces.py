"""Logs a sample of the scored rows as traces, with a span for each call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipelines.tracking.client import connect

MOST = 9


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    outputs: dict[str, Any]
    prompt_tokens: int
    completion_tokens: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    messages: list[dict[str, Any]]
    """The row, as in a request to OpenAI's chat completions, which the UI knows how to show."""
    answer: str
    tags: dict[str, str]
    calls: list[Call]


def write(uri: str, experiment_id: str, run_id: str, traces: Sequence[Trace]) -> int:
    """The worker's job. Returns how many did not arrive, since MLflow raises nothing for a trace that it loses."""
    import mlflow

    client = connect(uri)

    def missing() -> list[Trace]:
        logged = client.search_traces(locations=[experiment_id], run_id=run_id, include_spans=False)
        rows = {one.info.tags.get("row") for one in logged}
        return [trace for trace in traces if trace.tags["row"] not in rows]

    for trace in missing():  # a resumed run has some
        clock = time.time_ns() - int(1e9 * sum(call.seconds for call in trace.calls))
        root = mlflow.start_span_no_context(
            trace.name,
            "CHAIN",
            inputs={"messages": trace.messages},
            tags=trace.tags,
            metadata={"mlflow.sourceRun": run_id},
            experiment_id=experiment_id,
            start_time_ns=clock,
        )
        for call in trace.calls:
            span = mlflow.start_span_no_context(call.name, "LLM", root, start_time_ns=clock)
            tokens = {"input_tokens": call.prompt_tokens, "output_tokens": call.completion_tokens}
            span.set_attribute("mlflow.chat.tokenUsage", tokens | {"total_tokens": sum(tokens.values())})
            clock += int(1e9 * call.seconds)
            span.end(call.outputs, end_time_ns=clock)
        root.end({"messages": [{"role": "assistant", "content": trace.answer}]}, end_time_ns=clock)
    return len(missing())
