"""Locks that a dead process cannot keep: `flock` where the file system has it, and a lease elsewhere."""

import contextlib
import errno
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jbert.errors import UserError
from jbert.storage.buckets import is_remote
from jbert.storage.lease import FileSlot, HeldError, Lease, ObjectSlot

log = logging.getLogger(__name__)

Confirm = Callable[[], None]  # raises if the lock has been lost

_WITHOUT_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre, as it is often mounted
_SECONDS_BETWEEN_TRIES, _QUIET_TRIES = 0.1, 20


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[Confirm]:
    """Hold the lock during the block, or raise `HeldError` if another process has it."""
    with contextlib.ExitStack() as held:
        if is_remote(path):
            confirm = held.enter_context(Lease(ObjectSlot(path))).confirm
        else:
            try:
                # filelock's fallback is a plain file, which a process that is killed on another node would keep.
                held.enter_context(filelock.FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False))
                confirm = lambda: None  # noqa: E731
            except filelock.Timeout:
                raise HeldError(path) from None
            except OSError as error:
                if error.errno not in _WITHOUT_FLOCK:
                    raise
                confirm = held.enter_context(Lease(FileSlot(path.with_name(f"{path.name}.lease")))).confirm
        yield confirm


@contextlib.contextmanager
def writing(output: Path, lock: Path) -> Iterator[None]:
    """Hold the lock on a command's output, or refuse to go on if another command has it."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(exclusive(lock))
        except HeldError:
            raise UserError(f"Another command is writing {output}. Wait for it, or pass another --output.") from None
        yield


@contextlib.contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Hold the lock during the block, after waiting for any other process that has it."""
    with contextlib.ExitStack() as held:
        for tries in itertools.count():
            with contextlib.suppress(HeldError):
                held.enter_context(exclusive(path))
                break
            if tries == _QUIET_TRIES:
                log.info(f"Waiting for another process that is writing in {path.parent}.")
            time.sleep(_SECONDS_BETWEEN_TRIES)
        yield
