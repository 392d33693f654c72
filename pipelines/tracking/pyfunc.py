"""The code of an exported MLflow model. It is copied into the model's folder, beside `evaluate` and `optimize`."""

import base64
import json
import re
from importlib import import_module
from typing import Any, NamedTuple

import pandas
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel
from optimize.experience import Experience


class _Request(NamedTuple):
    """It is a tuple, since `Experience.answer_all` takes those."""

    images: list[bytes]
    instruction: str
    history: Any


class ExperienceModel(PythonModel):
    """Takes rows of `instruction` and `image`, in base64, with spaces between several. It never reads a path.

    `history` may hold the earlier turns, as a JSON list of OpenAI's messages.
    """

    def load_context(self, context: Any) -> None:
        for module in context.model_config.get("modules", ()):  # the user's own, which the model carries
            import_module(module)
        self._experience = Experience.load(context.artifacts["experience"])
        roles = [role for role in ("student", "disambiguator") if role in context.model_config]
        self._models: dict[str, Any] = {role: _model(context.model_config[role]) for role in roles}

    def predict(self, context: Any, model_input: pandas.DataFrame, params: Any = None) -> pandas.DataFrame:
        try:
            requests = [_request(row) for row in model_input.to_dict("records")]
            if self._experience.task == "synthesis":  # the generator is the caller's
                return pandas.DataFrame({"answer": [self._clarified(request) for request in requests]})
            answers = self._experience.answer_all(requests, **self._models)
        except (UserError, ValueError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if answers and all(one.failure for one in answers):
            raise MlflowException(f"No request got a reply: {answers[0].failure}")
        return pandas.DataFrame(
            [{"answer": one.text, "prediction": json.dumps(one.prediction), "status": one.status} for one in answers]
        )

    def _clarified(self, request: _Request) -> str:
        return self._experience.clarify(request.images, request.instruction, history=request.history, **self._models)


def _model(settings: dict[str, Any]) -> HostedModel | LocalModel:
    return HostedModel(**settings) if "base_url" in settings else LocalModel(**settings)


def _request(row: dict[str, Any]) -> _Request:
    encoded = re.sub(r"data:[^,]*,|[\r\n]", "", _text(row, "image"))
    try:
        images = [base64.b64decode(one, validate=True) for one in encoded.split()]
    except ValueError:
        raise UserError("image is not base64. Send the file's bytes, encoded.") from None
    return _Request(images, row["instruction"], json.loads(_text(row, "history") or "[]"))


def _text(row: dict[str, Any], column: str) -> str:
    """An empty cell may be None or NaN."""
    cell = row.get(column)
    return cell if isinstance(cell, str) else ""


set_model(ExperienceModel())
