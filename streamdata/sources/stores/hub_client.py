"""Our timeout and retries for the requests that `huggingface_hub` and `datasets` make about one repository.

Left alone they wait for ever on a stalled listing, and they take a card that could not be fetched for one that does
not exist, which changes the files that are read. They offer no setting for either, so their client's `send` is wrapped.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import get_session

from streamdata.core.errors import StorageError, first_line
from streamdata.core.per_process import PerProcess
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.retry import TransientError, failure_for, passing_failure, retrying

ACCESS_REMEDY = (
    "Check the name. For a private or gated data set, get access on its page, and run `hf auth login` or set HF_TOKEN."
)
_LARGEST_CARD_BYTES = 16 << 20
_wrapping = PerProcess(threading.Lock)


def broken_link(error: BaseException) -> TransientError | None:
    """By name, as the HTTP library differs between releases of `huggingface_hub`."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "OfflineModeIsEnabled" in kinds:  # a ConnectionError, but one that will not pass
        return None
    if kinds & {"TransportError", "DecodingError", "ConnectionError", "TimeoutError", "JSONDecodeError"}:
        return TransientError(first_line(error), unreachable=bool(kinds & {"ConnectError", "ConnectTimeout"}))
    return None


def _attempt(send: Callable[[], Any], place: str) -> Any:
    try:
        reply = send()
        if int(reply.headers.get("Content-Length") or 0) <= _LARGEST_CARD_BYTES:
            reply.read()  # also a streamed one, so that a break in it is retried here
    except Exception as error:
        raise broken_link(error) or error from None
    if reply.status_code in {401, 403} or passing_failure(reply.status_code, reply.headers):
        reply.close()
        raise failure_for(reply.status_code, reply.headers, place, ACCESS_REMEDY)
    return reply


@contextmanager
def patient_client(ours: Callable[[str], bool], place: str, options: SourceOptions) -> Iterator[None]:
    """Within this block, each request to a URL that is `ours` is retried on its own."""
    gave_up: list[StorageError] = []

    def patiently(request: Any, **how: Any) -> Any:
        if not ours(str(request.url)):
            return send(request, **how)
        if gave_up:
            raise gave_up[0]
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), options.timeout)
        try:
            return retrying(lambda: _attempt(lambda: send(request, **how), place), place, options)
        except StorageError as error:
            gave_up.append(error)
            raise

    with _wrapping.get():
        client: Any = get_session()
        send, client.send = client.send, patiently
        try:
            yield
        finally:
            client.send = send
            if gave_up:  # `datasets` would go on with whatever its cache holds
                raise gave_up[0] from None
