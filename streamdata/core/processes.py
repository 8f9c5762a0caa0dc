"""What every worker process needs, whatever its work."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback

import numpy as np

from streamdata.core.errors import StreamDataError


def settle_in(seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the job's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler that it set, to save a checkpoint say, must not run here
    faulthandler.enable(file=2)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    random.seed(seed := seed % (1 << 32))  # or all workers would draw the same numbers
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # the command line runs without it
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        torch.default_generator.manual_seed(seed)
    gc.freeze()  # or the collector would touch, and so copy, every object of the parent
    gc.set_threshold(50_000)  # records are made and dropped by the thousand, and hold no cycles


def portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or as text alone if it does not survive pickling."""
    told = "".join(traceback.format_exception(error.__cause__ or error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"A loader worker failed:\n{told}")
    if error.__cause__ is not None or not isinstance(error, StreamDataError):
        copy.add_note(told)
    return copy


def _exit_with_parent() -> None:
    """A worker may be minutes into a retry when its job is killed."""
    if (parent := multiprocessing.parent_process()) is not None:
        launcher = os.getppid()
        while parent.is_alive() and os.getppid() == launcher:
            parent.join(0.5)
        os._exit(1)
