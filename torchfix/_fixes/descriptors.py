"""Fetch a batch's shared memory from its worker, without ever blocking on that worker.

A tensor travels as a ticket. Unpickling it connects to the worker and asks for a descriptor, which
blocks for as long as the worker holds the GIL. Here each of those reads waits in `Crew.wait`, and
what has been fetched is kept, so an interrupted batch can be unpickled again.
"""

import os
import pickle
import sys
import threading
import time
from multiprocessing import connection, current_process, reduction
from typing import Any, Callable, Dict, Optional

from .._base import clock, processes

# We speak `multiprocessing.resource_sharer`'s private protocol, the same from 3.6 to 3.15.
SUPPORTED = os.name == "posix" and sys.version_info < (3, 16)


class _Local(threading.local):
    fetcher: Optional["Fetcher"] = None


_local = _Local()


class Unfinished(BaseException):
    """Carries what ended a wait out of `pickle.loads`. The message is still good."""


def detach(wrapped: Any, ticket: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `DupFd.detach`. Outside `Fetcher.loads` it changes nothing."""
    fetcher = _local.fetcher
    return wrapped(*args, **kwargs) if fetcher is None else fetcher.fetch(*ticket._id)


class Fetcher:
    def __init__(self) -> None:
        self._fetched: Dict[Any, int] = {}
        self._peer: Any = None  # the connection of the fetch under way
        self._asked = False
        self._waiting: Any = None  # the crew, its wait and the time-out, during `loads`

    def loads(self, message: Any, crew: Any, wait: Any, timeout: Optional[float]) -> Any:
        outer, _local.fetcher = _local.fetcher, self
        self._waiting, finished = (crew, wait, timeout), True
        try:
            return pickle.loads(message)
        except Unfinished:
            finished = False
            raise
        finally:
            _local.fetcher, self._waiting = outer, None
            if finished and (self._fetched or self._peer):
                self.close()

    def fetch(self, address: str, key: int) -> int:
        if (address, key) not in self._fetched:
            try:
                self._fetched[address, key] = self._fetch(address, key)
            except (OSError, EOFError):
                # Most likely the worker has died. Let the keeper say so, in better words.
                crew, wait, _ = self._waiting
                deadline = clock.now() + 1
                while "dead_worker" in crew.fixes and clock.now() < deadline:
                    wait(lambda seconds: time.sleep(0.005) or True, None)  # type: ignore[func-returns-value]
                raise
        return os.dup(self._fetched[address, key])

    def _fetch(self, address: str, key: int) -> int:
        if self._peer is None:
            self._peer, self._asked = connection.Client(address), False
        peer = self._peer
        readable = processes.poller(peer, self._waiting[0].stop)
        self._wait(readable)
        if not self._asked:
            self._peer = None  # a handshake cannot be resumed, only begun again
            patient: Any = _Patient(peer, lambda: self._wait(readable))
            try:
                connection.answer_challenge(patient, current_process().authkey)
                connection.deliver_challenge(patient, current_process().authkey)
            except BaseException:
                peer.close()
                raise
            peer.send((key, os.getpid()))
            self._peer, self._asked = peer, True
            self._wait(readable)
        self._peer = None
        with peer:
            return int(reduction.recv_handle(peer))

    def _wait(self, readable: Any) -> None:
        crew, wait, timeout = self._waiting
        try:
            wait(readable, timeout)
            crew.check()
        except BaseException as error:
            raise Unfinished(error) from None

    def close(self) -> None:
        while self._fetched:
            os.close(self._fetched.popitem()[1])
        self._peer = None


class _Patient:
    def __init__(self, peer: Any, wait: Callable[[], None]) -> None:
        self._peer, self._wait, self.send_bytes = peer, wait, peer.send_bytes

    def recv_bytes(self, limit: int) -> Any:
        self._wait()
        return self._peer.recv_bytes(limit)
