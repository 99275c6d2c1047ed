"""How much memory a step takes, and advice for when it runs out."""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator

import jax

from jbert.distributed.hardware import GIB
from jbert.errors import UserError, first_line

_MALLOC_SETTINGS = [(-1, -1), (-4, 0)]  # never trim the heap, and map no block by itself
_ADVICE = (
    "Raise train.micro_batches (the gradient stays the same) and set model.remat=full, or leave both unset; "
    "spread the weights over more devices with mesh.fsdp; or lower train.batch_size."
)


def reuse_freed_memory() -> None:
    """Keep glibc from handing a step's scratch memory back to the system.

    On a CPU, paging it in again can take a third of the next step. This changes the whole process, so only the commands
    call it.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # only the main thread's heap can hold large blocks
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        for setting in _MALLOC_SETTINGS:
            ctypes.CDLL(None).mallopt(*setting)


def device_capacity() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def peak_bytes() -> int:
    """Return the most memory that one of this host's devices has held, or on a CPU that the process has."""
    # A TPU counts a step's scratch memory as reserved, and only the arrays as in use.
    keys = ["peak_bytes_in_use", "peak_bytes_reserved"] if jax.default_backend() == "tpu" else ["peak_bytes_in_use"]
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    peaks = [sum(device_stats.get(key, 0) for key in keys) for device_stats in stats]
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def bytes_needed(step: jax.stages.Compiled) -> int:
    """Return the memory that the step takes on each device. The state is donated, so the result takes no more."""
    usage = step.memory_analysis()
    return 0 if usage is None else int(usage.argument_size_in_bytes + usage.temp_size_in_bytes)


def require_fit(step: jax.stages.Compiled | None, capacity: int, what: str) -> jax.stages.Compiled:
    """Refuse now what would otherwise fail days later, or on a CPU be killed without a word."""
    if step and bytes_needed(step) <= capacity:
        return step
    needed = f"{bytes_needed(step) / GIB:,.1f} GiB" if step else "more than there is"
    raise UserError(f"{what} needs {needed} on a device with {capacity / GIB:,.1f} GiB. {_ADVICE}")


def is_exhaustion(error: Exception) -> bool:
    """Return True if the device's main memory ran out. A TPU uses the same words for a kernel's vector memory."""
    if "vmem" in first_line(error).lower():
        return False
    return any(phrase in str(error).lower() for phrase in ("resource_exhausted", "out of memory", "hbmoom"))


@contextlib.contextmanager
def advice_on_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_exhaustion(error):
            raise
        raise UserError(f"The device ran out of memory ({first_line(error)}). {_ADVICE}") from None
