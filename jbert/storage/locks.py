"""Locks that a dead process cannot keep: `flock` where the file system has it, and elsewhere a lease that expires.

Every write names the version that it replaces, so of two processes only one succeeds, however their timing falls.
"""

import contextlib
import datetime
import email.utils
import errno
import itertools
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import filelock

from jbert.errors import UserError
from jbert.storage import buckets
from jbert.storage.buckets import is_remote

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 8.0
_MISSED_RENEWALS = 3

Confirm = Callable[[], None]  # raises if the lock has been lost

_WITHOUT_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre, as it is often mounted
_SECONDS_BETWEEN_TRIES, _QUIET_TRIES = 0.1, 20


class HeldError(Exception):
    """Another process holds the lock."""


class Entry(NamedTuple):
    """What a slot holds."""

    version: str
    content: str
    age: float  # at the least, in seconds


class Slot(Protocol):
    """One value that is replaced only by whoever names its version."""

    path: Path

    def read(self) -> Entry | None: ...

    def replace(self, version: str | None, content: str) -> bool:
        """Replace this version, or with None fill the empty slot. Return False if the slot holds something else."""

    def remove(self, version: str) -> None: ...


class ObjectSlot:
    """An object in a bucket, whose generation is its version."""

    def __init__(self, path: Path) -> None:
        self.path, self._storage = path, buckets.file_system(path)
        self._bucket, _, self._name = str(path).removeprefix("gs://").partition("/")

    def read(self) -> Entry | None:
        try:
            headers, body = self._storage.call("GET", "b/{}/o/{}", self._bucket, self._name)
            content = self._storage.cat_file(str(self.path)).decode(errors="replace")
        except FileNotFoundError:
            return None
        metadata = json.loads(body)
        # Both times are the service's, so this machine's clock plays no part.
        age = email.utils.parsedate_to_datetime(headers["Date"]) - datetime.datetime.fromisoformat(metadata["updated"])
        return Entry(str(metadata["generation"]), content, max(age.total_seconds(), 0))

    def replace(self, version: str | None, content: str) -> bool:
        url = self._storage.base.replace("/storage/v1/", "/upload/storage/v1/") + f"b/{self._bucket}/o"
        query = {"uploadType": "media", "name": self._name, "ifGenerationMatch": version or "0"}
        try:
            self._storage.call("POST", url, data=content.encode(), headers={"Content-Type": "text/plain"}, **query)
        except FileExistsError:  # this is how gcsfs reports a failed precondition
            return False
        return True

    def remove(self, version: str) -> None:
        self._storage.call("DELETE", "b/{}/o/{}", self._bucket, self._name, ifGenerationMatch=version)


class FileSlot:
    """A file, whose content is its version. Nodes' clocks may differ, so its age is not known."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Entry | None:
        try:
            content = self.path.read_text(errors="replace")
        except FileNotFoundError:
            return None
        return Entry(f"={content}", content, 0)

    def replace(self, version: str | None, content: str) -> bool:
        # A file system has no conditional write, but only one process can create a name.
        pending = self.path.with_name(f"{self.path.name}.{uuid.uuid5(uuid.NAMESPACE_OID, version or '').hex}")
        try:
            descriptor = os.open(pending, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        except FileExistsError:
            self._clear_if_abandoned(pending)
            return False
        with open(descriptor, "w") as file:
            file.write(content)
        if ((current := self.read()) and current.version) != version:
            pending.unlink()
            return False
        pending.replace(self.path)
        return True

    def _clear_if_abandoned(self, pending: Path) -> None:
        time.sleep(RENEWAL_SECONDS)  # far longer than a living process takes between the two steps
        pending.unlink(missing_ok=True)

    def remove(self, version: str) -> None:
        self.path.unlink()


class Lease(contextlib.AbstractContextManager["Lease"]):
    """A lock that is renewed in the background. Entering it raises `HeldError` if another holder is alive."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._owner = slot, uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="jbert-lease", daemon=True)

    def __enter__(self) -> Self:
        for _ in range(2):  # a holder may leave, or a dead one's last write be cleared, at any moment
            expired = self._expired()
            self._slot.replace(expired and expired.version, self._owner)
            if self._entry_if_held():  # the write may have arrived although its answer did not
                self._renewer.start()
                return self
        raise HeldError(self._slot.path)

    def confirm(self) -> None:
        if not self._entry_if_held():
            raise UserError(
                f"Another run has taken over {self._slot.path.parent}, while this one was frozen or cut off. "
                "Let that one go on, or stop it and run this again."
            )

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join(RENEWAL_SECONDS)
        with contextlib.suppress(Exception):  # it then expires by itself
            if not self._renewer.is_alive() and (entry := self._entry_if_held()):
                self._slot.remove(entry.version)

    def _entry_if_held(self) -> Entry | None:
        entry = self._slot.read()
        return entry if entry and entry.content.startswith(self._owner) else None

    def _expired(self) -> Entry | None:
        """Return the entry that a dead holder left, or None if the slot is empty."""
        if not (first := self._slot.read()):
            return None
        seconds_left = _MISSED_RENEWALS * RENEWAL_SECONDS - first.age
        if seconds_left > 0:
            log.info(f"Waiting up to {seconds_left:.0f} s to see if another run still holds {self._slot.path}.")
        deadline = time.monotonic() + seconds_left
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 8)
            if not (latest := self._slot.read()):
                return None
            if latest.version != first.version:
                raise HeldError(self._slot.path)
        return first

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # the next renewal may succeed, and `confirm` notices a loss
                if not (entry := self._entry_if_held()):
                    return
                self._slot.replace(entry.version, f"{self._owner} {uuid.uuid4().hex}")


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
