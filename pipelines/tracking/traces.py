"""Writes an application's MLflow traces as a chat log, with their photos. Only the worker imports this."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow.entities import Expectation, Feedback
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.tracing.attachments import Attachment

from evaluate.data.comments import FEEDBACK, RATING, is_a_rating
from evaluate.data.corrections import USER
from evaluate.errors import UserError
from evaluate.files import digest, json_lines, write_atomically

PAGE = 100
"""How many traces are asked for at a time."""
_MOST_NAMED = 30
"""How many experiments an error message lists."""
_MODEL_CALLS = ("CHAT_MODEL", "LLM")
_USUAL_EXPECTATION = "expected_response"
_NOBODY = ("default", "", None)
OUR_OWN = "visual-o1"
"""A tag on the traces that `optimize` and `evaluate` write, which are no application's."""


def write_log(client: Any, experiment: str, folder: Path) -> Path:
    """Writes a line for each trace with a call of a model, oldest first. Photos that are there already are kept."""
    found = client.get_experiment_by_name(experiment)
    if found is None:
        names = ", ".join(one.name for one in client.search_experiments(max_results=_MOST_NAMED))
        raise UserError(f"data.path: there is no MLflow experiment {experiment!r}. Check mlflow.uri. It has: {names}.")
    lines = []
    for trace in _traces(client, found.experiment_id):
        call = _main_call(trace)
        if call and trace.info.state == "OK":
            lines.append(_line(trace, call, folder))
    if not lines:
        raise UserError(
            f"data.path: the MLflow experiment {experiment!r} has no trace of a call to a model. Call "
            "mlflow.openai.autolog() in your application, and check its experiment."
        )
    write_atomically(folder / "traces.jsonl", json_lines(lines))
    return folder / "traces.jsonl"


def _traces(client: Any, experiment_id: str) -> Iterator[Any]:
    token = None
    while True:
        page = client.search_traces(
            locations=[experiment_id], max_results=PAGE, order_by=["timestamp_ms ASC"], page_token=token
        )
        yield from (trace for trace in page if OUR_OWN not in trace.info.tags)
        token = page.token
        if not token:
            return


def _main_call(trace: Any) -> Any:
    """Of several calls of a model, the last one with a photo gave the reply that people saw. There may be none."""
    calls = [span for span in trace.data.spans if span.span_type in _MODEL_CALLS and isinstance(span.inputs, dict)]
    calls = [span for span in calls if "messages" in span.inputs or "input" in span.inputs]
    with_a_photo = [span for span in calls if 'image_url"' in json.dumps(span.inputs)]
    return max(with_a_photo or calls, key=lambda span: span.start_time_ns, default=None)


def _line(trace: Any, call: Any, folder: Path) -> dict[str, Any]:
    own_tags = {name: value for name, value in trace.info.tags.items() if not name.startswith("mlflow.")}
    metadata = {name: value for name, value in trace.info.trace_metadata.items() if not name.startswith("mlflow.")}
    line = {
        "id": trace.info.trace_id,
        "request": _with_files(call.inputs, trace, folder),
        "response": call.outputs,
        "metadata": metadata | own_tags,
    }
    if user := trace.info.trace_metadata.get("mlflow.trace.user") or call.inputs.get("user"):
        line[USER] = user
    assessments = [one for one in trace.info.assessments if one.valid is not False]
    return line | _reference(assessments) | _feedback(assessments)


def _with_files(value: Any, trace: Any, folder: Path) -> Any:
    """MLflow moves each photo out of the request, and leaves an address of its own."""
    if isinstance(value, dict):
        return {key: _with_files(one, trace, folder) for key, one in value.items()}
    if isinstance(value, list):
        return [_with_files(one, trace, folder) for one in value]
    if not (isinstance(value, str) and value.startswith("mlflow-attachment:")):
        return value
    attachment = str((Attachment.parse_ref(value) or {}).get("attachment_id"))
    name = f"photos/{digest([trace.info.trace_id, attachment])[:24]}.image"
    if not (folder / name).exists():
        try:
            artifacts = get_artifact_repository(trace.info.tags["mlflow.artifactLocation"])
            write_atomically(folder / name, artifacts.download_trace_attachment(attachment))
        except (MlflowException, OSError) as error:
            raise UserError(
                f"data.path: the photo of the trace {trace.info.trace_id} cannot be read ({error}). Run where the "
                "experiment's artifacts can be reached, or delete that trace."
            ) from None
    return name


def _reference(assessments: list[Any]) -> dict[str, Any]:
    """The reference is the latest `expected_response`, or the one expectation. Several are an object's fields."""
    in_order = sorted(assessments, key=lambda one: one.last_update_time_ms or 0)
    expected = {one.name: one.value for one in in_order if isinstance(one, Expectation)}
    expected.pop("expected_facts", None)  # these two are for MLflow's own judges, and are no answer
    expected.pop("guidelines", None)
    if _USUAL_EXPECTATION in expected:
        return {"answers": expected[_USUAL_EXPECTATION]}
    if len(expected) == 1:
        return {"answers": next(iter(expected.values()))}
    return {"answers": expected} if expected else {}


def _feedback(assessments: list[Any]) -> dict[str, Any]:
    """People's feedback counts, or else that of MLflow's judges. A comment's author is taken as the row's user."""
    given = [one for one in assessments if isinstance(one, Feedback) and not one.error]
    from_people = [one for one in given if one.source.source_type != "LLM_JUDGE"]
    given = sorted(from_people or given, key=lambda one: one.last_update_time_ms or 0)
    ratings = [one.value for one in given if is_a_rating(one.value)]
    comments = [one.value for one in given if isinstance(one.value, str) and not is_a_rating(one.value)]
    comments += [one.rationale for one in given if one.rationale]
    columns: dict[str, Any] = {}
    if ratings:
        columns[RATING] = ratings[-1]
    if comments:
        columns[FEEDBACK] = "\n".join(comments)
    if comments and given[-1].source.source_id not in _NOBODY:
        columns[USER] = given[-1].source.source_id
    return columns
