"""Turn running out of memory into advice."""

import contextlib
import os
from collections.abc import Iterator

import jax

from jbert.errors import UserError, first_line

_ADVICE = (
    "Raise train.micro_batches (the gradient stays the same), set model.remat=full, "
    "spread the weights over the devices with mesh.fsdp, or lower train.batch_size."
)


def device_capacity() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def check_fits(step: jax.stages.Compiled, what: str) -> None:
    """Refuse now what would otherwise fail days later, or on a CPU be killed without a word."""
    usage = step.memory_analysis()
    if usage is None:
        return
    needed, capacity = usage.argument_size_in_bytes + usage.temp_size_in_bytes, device_capacity()
    if needed > capacity:
        raise UserError(f"{what} needs {needed / 2**30:,.1f} GiB on a device with {capacity / 2**30:,.1f}. {_ADVICE}")


@contextlib.contextmanager
def advice_on_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(sign in str(error).lower() for sign in ("resource_exhausted", "out of memory", "hbmoom")):
            raise
        raise UserError(f"The device ran out of memory ({first_line(error)}). {_ADVICE}") from None
