"""A bad network on loopback: a proxy that fails, cuts and stalls requests, and keeps a log of them."""

import http.client
import random
import re
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.helpers.web import Reply, Server

# drop: hangs up unanswered. cut: hangs up midway. hang: never answers. stall: goes silent midway.
FAULTS = (Reply(500), Reply(503), Reply(429, {"Retry-After": "0"}), "drop", "cut", "cut", "hang", "stall")
_LONGEST_SILENCE_SECONDS = 600


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # with names in lower case
    time: float
    port: int  # the client's, which tells connections apart
    fault: object = None
    sent: int = 0  # bytes of the body

    @property
    def start(self):
        """The first byte asked for, if this is a ranged read."""
        asked = re.match(r"bytes=(\d+)", self.headers.get("range", ""))
        return asked and int(asked[1])

    @property
    def lists(self):
        return "list-type=" in self.path or "/tree/" in self.path


def s3_error(status, code):
    return Reply(status, body=f"<Error><Code>{code}</Code><Message>scripted</Message></Error>".encode())


class Proxy(Server):
    """Stands in front of `upstream`. The Host header is passed on, so signatures hold and links lead back here.

    A request meets the first scripted fault that fits it, or else a seeded one with probability `rate`.
    """

    keeps_connections = True

    def __init__(self, upstream, rate=0.0, seed=0, delay=0.0):
        self._upstream, self._lock = urlsplit(upstream).netloc, threading.Lock()
        self.reset(rate, seed, delay)
        super().__init__()

    def reset(self, rate=0.0, seed=0, delay=0.0):
        with self._lock:
            self.rate, self.delay, self._random = rate, delay, random.Random(seed)
            self.log, self._scripts, self._deck = [], [], []

    def script(self, fault, times=None, when=lambda request: True):
        """Meet the next `times` requests (or all) for which `when` holds with a `Reply` or a fault's name."""
        with self._lock:
            self._scripts.append([fault, float("inf") if times is None else times, when])

    @property
    def faults(self):
        return [request.fault for request in self.log if request.fault]

    def _choose(self, request):
        for script in self._scripts:
            fault, times, when = script
            if times and when(request):
                script[1] -= 1
                return fault
        if self._random.random() >= self.rate:
            return None
        self._deck = self._deck or self._random.sample(FAULTS, len(FAULTS))  # so that a short test meets every kind
        return self._deck.pop()

    def serve(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        logged = Request(request.command, request.path, headers, time.monotonic(), request.client_address[1])
        with self._lock:
            self.log.append(logged)
            fault = logged.fault = self._choose(logged)
        time.sleep(self.delay)
        if isinstance(fault, Reply):
            return request.send(fault)
        if fault not in {"drop", "hang"}:
            reply = self._forward(request)
            logged.sent = len(reply.body) // (2 if fault else 1)
            if reply.body or not fault:  # a reply without a body can only be lost whole
                request.send(reply, logged.sent)
        if fault in {"hang", "stall"}:
            request.connection.settimeout(_LONGEST_SILENCE_SECONDS)
            with suppress(OSError):
                request.connection.recv(1)  # until the client gives up
        request.close_connection |= bool(fault)
        return None

    def _forward(self, request):
        with closing(http.client.HTTPConnection(self._upstream)) as upstream:
            upstream.request(request.command, request.path, request.body or None, dict(request.headers))
            reply = upstream.getresponse()
            headers = {k: v for k, v in reply.getheaders() if k.lower() not in {"connection", "transfer-encoding"}}
            headers |= {} if self.keeps_connections else {"Connection": "close"}
            return Reply(reply.status, headers, reply.read())
