"""The commands. Only this package touches Hydra, Ray, MLflow or the terminal."""

import sys
from importlib.util import find_spec
from pathlib import Path

_TELLING_FILES = {"evaluate": "results.py", "optimize": "experience.py", "conf": "optimize.yaml"}
"""For each of our packages with a common name, a file that a stranger's package would not have."""


def _refuse_shadowed_packages() -> None:
    """Python would import a stranger's package in place of ours, and fail with a baffling error."""
    for name, telling_file in _TELLING_FILES.items():
        spec = find_spec(name)
        if not (spec and spec.origin):  # a namespace package has no origin, and hides nothing
            continue
        if any(Path(folder, telling_file).exists() for folder in spec.submodule_search_locations or []):
            continue
        problem = (
            f"{spec.origin} hides Visual-O1's own `{name}` package. If it is yours, rename it or run from "
            "another folder. If it is Hugging Face's, install Visual-O1 beside it with `pip install .`, and run "
            "it from outside the checkout."
        )
        is_a_python_call = "visual_o1" in sys.modules
        raise ImportError(problem) if is_a_python_call else SystemExit(f"error: {problem}")


_refuse_shadowed_packages()
