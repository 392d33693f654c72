"""Learns a short prompt that helps a vision-language model with vague instructions.

result = visual_o1.optimize(rows, student=model, teacher=model)
result.experience.answer("photo.jpg", "the far one, what shade", model)
"""

from pipelines.api import evaluate, optimize  # isort: skip  # first, since it checks that nothing hides our packages

from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel
from evaluate.models.lockstep import CallFailed
from optimize.experience import Experience

__all__ = ["CallFailed", "Experience", "HostedModel", "LocalModel", "UserError", "evaluate", "optimize"]
