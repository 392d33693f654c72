"""The code of an exported MLflow model. It is copied into the model's folder, beside `evaluate` and `optimize`."""

import base64
import json
import re
from importlib import import_module
from typing import Any

import pandas
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel
from optimize.experience import Experience


class ExperienceModel(PythonModel):
    """Takes rows of `instruction` and `image`, in base64, with spaces between several. It never reads a path.

    `history` may hold the earlier turns, as a JSON list of OpenAI's messages.
    """

    def load_context(self, context: Any) -> None:
        for module in context.model_config.get("modules", ()):  # the user's own, which the model carries
            import_module(module)
        self._experience = Experience.load(context.artifacts["experience"])
        roles = [(role, one) for role, one in context.model_config.items() if role in ("student", "disambiguator")]
        self._models: dict[str, Any] = {
            k: (HostedModel if "base_url" in one else LocalModel)(**one) for k, one in roles
        }

    def predict(self, context: Any, model_input: pandas.DataFrame, params: Any = None) -> pandas.DataFrame:
        try:
            requests = [_request(row) for row in model_input.to_dict("records")]
            if self._experience.task == "synthesis":  # the generator is the caller's
                clear = [self._experience.clarify(i, text, history=h, **self._models) for i, text, h in requests]
                return pandas.DataFrame({"answer": clear})
            answers = self._experience.answer_all(requests, **self._models)
        except (UserError, ValueError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if answers and all(one.failure for one in answers):
            raise MlflowException(f"No request got a reply: {answers[0].failure}")
        return pandas.DataFrame(
            [{"answer": one.text, "prediction": json.dumps(one.prediction), "status": one.status} for one in answers]
        )


def _request(row: dict[str, Any]) -> tuple[list[bytes], str, Any]:
    image, history = (cell if isinstance(cell, str) else "" for cell in map(row.get, ("image", "history")))
    try:
        images = [base64.b64decode(one, validate=True) for one in re.sub(r"data:[^,]*,|[\r\n]", "", image).split()]
    except ValueError:
        raise UserError("image is not base64. Send the file's bytes, encoded.") from None
    return images, row["instruction"], json.loads(history or "[]")


set_model(ExperienceModel())
