"""Packs models and jobs for Ray's workers, and says so when one cannot travel."""

from typing import Generic, TypeVar, cast

from pipelines.cluster.start import import_ray

T = TypeVar("T")


class NotPortable(Exception):
    """Something cannot reach Ray's workers, so it has to run in this process. The message says what, and why."""


class Pickled(Generic[T]):
    """Classes and functions from a script or a notebook travel whole. The value itself is left untouched."""

    def __init__(self, value: T, name: str) -> None:
        self._name = name
        try:
            self._content = import_ray().cloudpickle.dumps(value)
        except Exception as error:  # a user's __getstate__ may raise anything
            raise NotPortable(f"{name} cannot be pickled ({error})") from error

    def load(self) -> T:
        try:
            return cast(T, import_ray().cloudpickle.loads(self._content))
        except Exception as error:
            raise NotPortable(f"{self._name} cannot be unpickled on a worker ({error})") from error
