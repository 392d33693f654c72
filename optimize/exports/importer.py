"""The opening of the Python export: imports the modules that the file carries."""

import importlib.util
import sys
from typing import Any


class CarriedModules:
    """They live under a package name of their own, where no installed package can be taken for them."""

    def __init__(self, package: str, sources: dict[str, str]) -> None:
        self._package, self._sources = package, {f"{package}.{name}": source for name, source in sources.items()}
        sys.meta_path.insert(0, self)
        for name in self._sources:
            importlib.import_module(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] != self._package:
            return None
        is_package = any(other.startswith(f"{name}.") for other in self._sources)
        if not is_package and name not in self._sources:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        exec(compile(self._sources.get(module.__name__, ""), module.__name__, "exec"), module.__dict__)
