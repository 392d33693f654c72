"""The models that an experience names: how to load one again, and how another differs from it."""

from collections.abc import Mapping
from typing import Any

from evaluate.errors import UserError
from evaluate.models import LocalModel

Identity = Mapping[str, Any]
"""What `ModelInfo.identity` holds."""

_LOCAL_SETTINGS = ("name", "revision", "precision", "image_splitting", "image_size", "thinking", "reasoning_tokens")
_OPTIONAL_LOCAL_SETTINGS = ("thinking", "image_size")
"""An identity leaves these out where they are not set, so they may be in only one of two."""
_WITHOUT_EFFECT = ("device", "api_version")


def local_model(identity: Identity, role: str) -> LocalModel:
    """Returns the model with that identity. A file alone never causes anything to be sent to an endpoint."""
    if identity.get("kind") != "hf":
        raise UserError(
            f"This experience was learned with {identity.get('name')}, which is not a local model. Name the "
            f"{role} yourself: {role}=openai {role}.name=... {role}.base_url=..., or in Python, "
            f"{role}=HostedModel(name=..., base_url=...)."
        )
    settings = {key: identity[key] for key in _LOCAL_SETTINGS if key in identity}
    if settings["precision"] == "int8":  # which is what auto gives, on a processor that has it
        settings |= {"precision": "auto", "device": "cpu"}
    return LocalModel(**settings)


def differences(ours: Identity, theirs: Identity) -> str:
    """Says how their model differs from ours in what may change its answers. It is "" where it does not."""
    keys = list(ours)
    if ours.get("kind") == "hf":
        keys += [key for key in _OPTIONAL_LOCAL_SETTINGS if key not in ours]
    changed = [key for key in keys if key not in _WITHOUT_EFFECT and ours.get(key) != theirs.get(key)]
    if "name" in changed:
        changed = ["name"]
    return ", ".join(f"{key} {theirs.get(key)} instead of {ours.get(key)}" for key in changed)


def have_same_weights(one: Identity, other: Identity) -> bool:
    """The same revision is enough, since a folder of weights may have moved to another name."""
    has_same_revision = bool(one.get("revision")) and one.get("revision") == other.get("revision")
    return has_same_revision or one.get("name") == other.get("name")
