"""The pin-memory thread. It runs the framework's own loop, between two queues of ours."""

import threading
from queue import Empty
from typing import Any, Optional

from .crew import Crew, Ended
from .inbox import Inbox


def loop(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the framework's pin loop."""
    inbox = getattr(args[0].get, "__self__", None) if args else None
    if not isinstance(inbox, Inbox):
        return wrapped(*args, **kwargs)
    crew, pinned = inbox.crew, inbox.crew.pinned
    if pinned is None:  # the crew ended before this thread got to run
        return None
    crew.pin_thread = threading.current_thread()
    try:
        if "pin_loop" in crew.fixes:
            return wrapped(_Source(crew, inbox), pinned, *args[2:], **kwargs)
        pinned.settled.set()
        args[0].get = _Source(crew, inbox).get_within
        return wrapped(args[0], pinned, *args[2:], **kwargs)
    except Ended:
        return None
    except BaseException as error:
        if crew.released_at is None or "pin_loop" not in crew.fixes:
            # It begins with torch's words, which programs match.
            crew.release(f"Pin memory thread exited unexpectedly: {type(error).__name__}: {error}")
            raise
        return None
    finally:
        pinned.settled.set()


class _Source:
    def __init__(self, crew: Crew, inbox: Inbox) -> None:
        self._crew, self._inbox, self._pinned = crew, inbox, crew.pinned

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        crew, pinned = self._crew, self._pinned
        if not pinned.settled.is_set():
            pinned.settled.set()
        while True:
            pinned.busy = False
            try:
                message = self._inbox.receive(self._wait, None)
            except Exception:
                if crew.released_at is None:
                    raise
            if crew.released_at is not None:
                raise Ended
            if type(message) is tuple or message is None:
                pinned.busy = True
                return message
            pinned.put(message)  # torch 1.7's pin loop cannot unpack its own acknowledgement

    def get_within(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        """With the fix off, the loop polls its queue and its done event as on stock."""
        return self._inbox.receive(self._wait, timeout if block else 0)

    def _wait(self, ready: Any, timeout: Optional[float]) -> None:
        """No slices: releasing the crew ends every wait."""
        is_ready = ready(timeout)
        if self._crew.released_at is not None:
            raise Ended
        if not is_ready:
            raise Empty
