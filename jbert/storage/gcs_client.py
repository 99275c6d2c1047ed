"""The Cloud Storage client that jbert, etils and Orbax all use: gcsfs's plain one, with what a long run needs.

The methods with an underscore are gcsfs's asynchronous interface. tests/storage/test_services.py pins each of them.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO, cast

import aiohttp
import google.auth.exceptions
from gcsfs.core import GCSFileSystem
from gcsfs.retry import is_retriable

from jbert.errors import ServiceError

PATIENCE_SECONDS = 90  # gcsfs by itself gives up after half a minute

# gcsfs would wait for ever on a connection that has gone silent.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=120)


class Client(GCSFileSystem):
    """A client that sees only objects, so that a bucket with a hierarchical namespace looks like any other."""

    def __init__(self, **options: Any) -> None:
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for each error that it raises
        # Another host may have written since the last listing.
        super().__init__(**{"use_listings_cache": False, "requests_timeout": _TIMEOUT} | options)

    async def _request(self, *arguments: Any, **options: Any) -> Any:
        request = super()._request
        return await _patiently(lambda: request(*arguments, **options))

    async def _get_file(self, source: str, target: str, **options: Any) -> None:
        if _is_gzipped(await self._info(source)):
            options["headers"] = {}  # in one request: the service ignores a range of such an object
        get_file = super()._get_file
        await _patiently(lambda: get_file(source, target, **options))

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        file = super()._open(path, mode, **options)
        if mode != "rb" or not _is_gzipped(file.details):
            return file
        # Its listed size is the compressed one, at which gcsfs would stop reading.
        file.close()
        with tempfile.TemporaryDirectory() as scratch:
            self.get_file(path, f"{scratch}/object")
            return cast(BinaryIO, open(f"{scratch}/object", "rb"))

    async def _info(self, path: str, **options: Any) -> dict[str, Any]:
        """Report a folder without objects as missing. A hierarchical namespace keeps it, and Orbax would refuse it."""
        entry: dict[str, Any] = await super()._info(path, **options)
        bucket, folder, _ = self.split_path(path)
        if entry["type"] == "directory" and folder.strip("/"):
            prefix = f"{folder.rstrip('/')}/"
            page = await self._call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1, json_out=True)
            while not page.get("items") and (token := page.get("nextPageToken")):
                page = await self._call("GET", "b/{}/o", bucket, prefix=prefix, pageToken=token, json_out=True)
            if not page.get("items"):
                raise FileNotFoundError(path)
        return entry

    async def _isfile(self, path: str) -> bool:
        return await self._kind(path) == "file"

    async def _isdir(self, path: str) -> bool:
        return await self._kind(path) == "directory"

    async def _kind(self, path: str) -> str | None:
        """Return the path's type, or None if it is missing. fsspec would take any other error to mean that too."""
        try:
            return str((await self._info(path))["type"])
        except FileNotFoundError:
            return None


def _is_gzipped(entry: dict[str, Any]) -> bool:
    return entry.get("contentEncoding") == "gzip"


async def _patiently(request: Callable[[], Awaitable[Any]]) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await request()
        except Exception as error:
            if not _may_pass(error):
                raise
            if time.monotonic() > deadline:
                raise ServiceError("Cloud Storage", error) from None
            await asyncio.sleep(1)


def _may_pass(error: Exception) -> bool:
    """Return True for a time-out, a lost connection, a 429 or a 5xx, and False for refused credentials."""
    # gcsfs raises a 401 for any token that it could not renew, even if the metadata server was only down.
    for renewal in (error, error.__cause__):
        if isinstance(renewal, google.auth.exceptions.RefreshError):
            return bool(renewal.retryable) or _went_unanswered(renewal.__cause__)
    if getattr(error, "code", None) == 401:
        return False
    return is_retriable(error) or isinstance(error, TimeoutError | google.auth.exceptions.TransportError)


def _went_unanswered(error: BaseException | None) -> bool:
    """Return False if the metadata server gave a final answer, as it does on a machine without a service account."""
    if not isinstance(error, google.auth.exceptions.TransportError):
        return False
    return not any(400 <= getattr(response, "status", 0) < 500 for response in error.args)
