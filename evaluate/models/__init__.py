"""Models: a list of requests in, a list of replies out. Importing this package loads no heavy library."""

from evaluate.models.hosted import HostedModel
from evaluate.models.local import LocalModel
from evaluate.models.protocol import Abilities, Failure, Model, ModelInfo, Reply, Request, Turn

__all__ = ["Abilities", "Failure", "HostedModel", "LocalModel", "Model", "ModelInfo", "Reply", "Request", "Turn"]
