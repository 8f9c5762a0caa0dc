"""Starts a worker by `fork`, `spawn` or `forkserver`, from any script or notebook.

Left to themselves the last two run the user's script again, and so need it to have a `__main__` guard.
"""

import inspect
import pickle
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing.process import BaseProcess
from typing import Any

from streamdata.runtime.lanes.by_value import ByValue, Pickled
from streamdata.runtime.lanes.rounds import Job
from streamdata.support.errors import ConfigError, first_line
from streamdata.support.processes import PerProcess

_GUARD = re.compile(r"""^if __name__ ?== ?["']__main__["']""", re.MULTILINE)
_starting = PerProcess(threading.Lock)


def start_worker(
    context: Any, work: Callable[[socket.socket, Job | Pickled[Job]], None], link: socket.socket, job: Job
) -> BaseProcess:
    """A running process that calls `work`, which must pass its second argument through `received`."""

    def started(sent: Job | ByValue) -> BaseProcess:
        process: BaseProcess = context.Process(target=work, args=(link, sent), name="streamdata", daemon=True)
        process.start()
        return process

    if context.get_start_method() == "fork":
        return started(job)
    with _starting.get():
        try:
            with _script_left_out():
                return started(ByValue(job))
        except pickle.PicklingError as error:
            if _script_is_guarded():  # by running it, the worker makes its own copy of a global such as a model
                with suppress(pickle.PicklingError, AttributeError, TypeError):
                    return started(job)
            raise ConfigError(
                f"The stream cannot be sent to a worker: {first_line(error)}. If one of its functions uses such an "
                "object, make the object in a function with @functools.cache, and call that. Or use num_workers=0."
            ) from None


def received(job: Job | Pickled[Job]) -> Job:
    """In the worker, the job that it was started with."""
    try:
        return job.load() if isinstance(job, Pickled) else job
    except Exception as error:
        raise ConfigError(
            f"A worker cannot rebuild the stream: {first_line(error)}. "
            "Define what its functions use in a module that can be imported, or use num_workers=0."
        ) from error


@contextmanager
def _script_left_out() -> Iterator[None]:
    """multiprocessing does not run a main module again whose import name is `__main__`, as that of a zip file is."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


def _script_is_guarded() -> bool:
    try:
        return bool(_GUARD.search(inspect.getsource(sys.modules["__main__"])))
    except (OSError, TypeError):  # a notebook, or a prompt
        return False
