"""Pickling for a process that has not run the user's script or notebook: what that defines is sent along."""

import functools
import io
import os
import pickle
import sys
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import cloudpickle

from streamdata.support.errors import first_line

T = TypeVar("T")

_CachedFunction = type(functools.cache(len))


@dataclass(frozen=True)
class ByValue:
    """An argument of a new process, which gets it as `Pickled`.

    It is pickled only while the process starts, because at no other time can shared memory and locks be sent.
    """

    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump(self.value)
            pickler.dump(dict(pickler.classes_of_main))
        except Exception as error:  # each library refuses with an error of its own choice
            raise pickle.PicklingError(first_line(error)) from error
        return Pickled, (file.getvalue(), dict(os.environ))


@dataclass(frozen=True, repr=False)
class Pickled(Generic[T]):
    """What a new process gets for a `ByValue`."""

    data: bytes
    environment: dict[str, str]

    def load(self) -> T:
        # A fork server hands on the environment of the time when it was started.
        os.environ.clear()
        os.environ.update(self.environment)
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        value: T = unpickler.load()
        # Records and errors go back by plain pickle, which looks their classes up by name.
        vars(sys.modules["__main__"]).update(unpickler.load())
        return value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        self._main = sys.modules["__main__"]
        if self._main.__name__ == "__mp_main__":  # the script's name in a rank that multiprocessing has spawned
            cloudpickle.register_pickle_by_value(self._main)
        self.classes_of_main: dict[str, Any] = {}
        self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, dict(ForkingPickler(file).dispatch_table))
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == self._main.__name__:
            if value is vars(self._main).get(name := value.__name__):
                self.classes_of_main[name] = value
        elif isinstance(value, _CachedFunction) and value.__module__ == self._main.__name__:
            return _cached, (value.__wrapped__, value.cache_parameters())  # cloudpickle would send only its name
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
