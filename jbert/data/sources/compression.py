"""Decompress gzip, bzip2, xz and zstd files, which are recognised by their first bytes."""

import bz2
import gzip
import importlib
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"  # imported by the first such file


def _open_zstd(raw: BinaryIO) -> Any:
    zstd = importlib.import_module(_ZSTD)
    long_windows = {int(zstd.DecompressionParameter.window_log_max): 31}  # `zstd --long` is common for large dumps
    return zstd.ZstdFile(raw, options=long_windows)


_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw, mode="rb"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


def decompress(raw: BinaryIO) -> BinaryIO:
    """Return the file's content from its start, which is `raw` itself if it is not compressed."""
    raw.seek(0)
    head = raw.read(16)
    raw.seek(0)
    return next((opener(raw) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), raw)


def decompression_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the errors that reading a damaged compressed file can have raised, with these others."""
    errors: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError, *others)
    return (*errors, sys.modules[_ZSTD].ZstdError) if _ZSTD in sys.modules else errors
