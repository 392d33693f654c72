"""The commands. Only this package touches Hydra, Ray, MLflow or the terminal."""

import sys
from importlib.util import find_spec
from pathlib import Path


def _refuse_shadowed_packages() -> None:
    """Our packages have common names, and Python would import a stranger's with a baffling error."""
    for name, ours in (("evaluate", "results.py"), ("optimize", "experience.py"), ("conf", "optimize.yaml")):
        spec = find_spec(name)
        if spec and spec.origin and not any(Path(f, ours).exists() for f in spec.submodule_search_locations or []):
            problem = (
                f"{spec.origin} hides Visual-O1's own `{name}` package. If it is yours, rename it or run from "
                "another folder. If it is Hugging Face's, install Visual-O1 beside it with `pip install .`, and run "
                "it from outside the checkout."
            )
            raise ImportError(problem) if "visual_o1" in sys.modules else SystemExit(f"error: {problem}")


_refuse_shadowed_packages()
