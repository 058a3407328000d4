"""Makes a fork wait for the batch that another thread is computing.

A child has only the thread that forked, so a lock that another thread held, in our code, the BLAS or Python's import
system, would never be released there.
"""

import contextlib
import os
import threading
from collections.abc import Iterator


class _ForkGuard:
    """Lets any number of threads be inside at once. A fork waits until all have left, and keeps others out."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed, self._inside, self._forks = threading.Condition(), set[int](), 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._forks)
                self._inside.add(thread)
            yield
        finally:
            with self._changed:
                self._inside.discard(thread)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside <= {threading.get_ident()})

    def open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


without_forks = _ForkGuard()  # `with without_forks():` must not be nested.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=without_forks.close, after_in_parent=without_forks.open, after_in_child=without_forks.reset
    )
