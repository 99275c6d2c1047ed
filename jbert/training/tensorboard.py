"""Metrics as TensorBoard events. The libraries that write these import PyTorch or TensorFlow wherever they find one."""

import struct
import time
from collections.abc import Mapping

import google_crc32c


def header() -> bytes:
    return _record(_field(3, b"brain.Event:2"))  # Event.file_version


def scalars(step: int, metrics: Mapping[str, float]) -> bytes:
    # Summary.Value has a tag and a 32-bit simple_value; Event has a step and a summary.
    values = (_field(1, tag.encode()) + b"\x15" + struct.pack("<f", value) for tag, value in metrics.items())
    return _record(b"\x10" + _varint(step) + _field(5, b"".join(_field(1, value) for value in values)))


def _record(fields: bytes) -> bytes:
    """Return an Event, which opens with its time, framed as a TFRecord."""
    event = b"\x09" + struct.pack("<d", time.time()) + fields
    return _with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event)


def _with_checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
