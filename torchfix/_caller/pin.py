"""The pin-memory thread, which runs the framework's own loop between two queues of ours.

Runs on the pin thread. The caller only takes from the far end of the `PinnedQueue`.

    workers --> Inbox --> _Source.get --> torch's loop --> PinnedQueue --> next()

On stock, that loop polls its input and a done event. Before torch 1.2 it goes on pinning after the
iterator is done (pytorch #23646). On any release it can hang on half a message from a killed
worker, or die with a traceback when a worker's socket goes away. Our `get` has no such wait: a
request to stop ends it at once, with an exception that passes through the loop and ends quietly in
`loop`.
"""

import threading
from collections import deque
from queue import Empty
from typing import Any, Deque, Dict, Optional, Sequence

from .._base.protocols import Message
from .._contract import wrapper
from .._group.group import Endpoint, StopRequested, WorkerGone, WorkerGroup
from .._group.inbox import Inbox, Ready
from . import calls
from .queues import ResultQueue


class PinnedQueue(Endpoint):
    """From the pin thread to the caller. Unlike `queue.Queue`, it can be interrupted anywhere."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self.messages: Deque[Message] = deque()
        group.endpoints.append(self)

    def put(self, message: Message, timeout: Optional[float] = None) -> None:
        if not self._group.lifecycle.is_stop_requested:
            self.messages.append(message)
        self._group.pin.news.wake()

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        while not self.messages:
            if self._group.paused_for:
                raise WorkerGone
            calls.wait(self._group, self._is_ready, timeout if block else 0)
        message = self.messages.popleft()
        self._group.traffic.note_delivered(message)
        return message

    def get_nowait(self) -> Message:
        return self.get(False)

    def _is_ready(self, seconds: float) -> bool:
        return bool(self.messages) or self._group.pin.news.wait(seconds)

    def qsize(self) -> int:
        return len(self.messages)

    def empty(self) -> bool:
        return not (self.messages or self._group.paused_for)  # Only a `get` resumes reading.

    def close(self) -> None:
        self.messages.clear()


def adopt(group: WorkerGroup, thread: threading.Thread) -> None:
    """Both the constructor and the thread itself call this, as either may get there first."""
    group.pin.thread = thread


@wrapper
def loop(wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """Wraps the framework's pin loop."""
    results = getattr(args[0].get, "__self__", None) if args else None
    if not isinstance(results, ResultQueue):
        return wrapped(*args, **kwargs)
    group = results.inbox.group
    is_fixed = group.config.fixes.pin_loop
    pinned = next((each for each in group.endpoints if isinstance(each, PinnedQueue)), None)
    try:
        if pinned is None:  # The group has ended before this thread got to run.
            return None
        adopt(group, threading.current_thread())
        if is_fixed:
            return wrapped(_Source(results.inbox, pinned), pinned, *args[2:], **kwargs)
        group.pin.is_set_up.set()
        args[0].get = _Source(results.inbox, pinned).get_as_stock
        return wrapped(args[0], pinned, *args[2:], **kwargs)
    except StopRequested:
        return None
    except BaseException as error:
        if is_fixed and group.lifecycle.is_stop_requested:
            return None
        # The text begins with torch's own, which programs match.
        group.request_stop(
            f"Pin memory thread exited unexpectedly: {type(error).__name__}: {error}"
        )
        raise
    finally:
        group.pin.is_set_up.set()


class _Source:
    """The pin loop's input."""

    def __init__(self, inbox: Inbox, pinned: PinnedQueue) -> None:
        self._group, self._inbox, self._pinned = inbox.group, inbox, pinned

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        state, lifecycle = self._group.pin, self._group.lifecycle
        if not state.is_set_up.is_set():
            state.is_set_up.set()
        while True:
            state.has_batch = self._group.header.is_pinning = False
            try:
                message = self._inbox.receive(self._wait, None)
            except WorkerGone:
                # The caller forks the new worker meanwhile, so this thread then holds no lock.
                state.go_on.wait()
                continue
            except Exception:
                if not lifecycle.is_stop_requested:
                    raise
            if lifecycle.is_stop_requested:
                raise StopRequested
            if type(message) is tuple or message is None:
                state.has_batch = self._group.header.is_pinning = True
                return message
            self._pinned.put(message)  # torch 1.7's pin loop cannot unpack its own acknowledgement.

    def get_as_stock(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        """With the fix off, the loop polls its queue and its done event."""
        return self._inbox.receive(self._wait, timeout if block else 0)

    def _wait(self, ready: Ready, timeout: Optional[float]) -> None:
        """This needs no slices, because a request to stop ends the wait."""
        is_ready = ready(timeout)
        if self._group.lifecycle.is_stop_requested:
            raise StopRequested
        if not is_ready:
            raise Empty
