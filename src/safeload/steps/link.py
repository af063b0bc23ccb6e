"""The child's end of a conversation, in which a running function and the host exchange messages."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable
from typing import Any


class Link:
    """Carries pickled messages. Any thread may send."""

    def __init__(
        self, next_steps: Callable[[], list[tuple[Any, ...]]], reply: Callable[[bytes], None]
    ) -> None:
        self._next_steps = next_steps
        self._reply = reply
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def send(self, message: object) -> None:
        """Send a message, in the form of a call's result. A forked process sends nothing."""
        if os.getpid() != self._pid:
            return
        result = pickle.dumps((True, pickle.dumps(message), ""))
        with self._lock:
            self._reply(result)

    def receive(self) -> Any:
        """Wait for the host's next message."""
        [(_verb, pickled)] = self._next_steps()
        return pickle.loads(pickled)
