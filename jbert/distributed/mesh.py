"""Arrange the devices in a mesh of data x fsdp x tensor, and feed it batches while earlier steps run."""

import collections
import dataclasses
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from jbert import sharding
from jbert.config import MeshConfig
from jbert.distributed.hardware import GPUS_PER_NODE
from jbert.errors import UserError
from jbert.sharding import ROW_AXES
from jbert.types import Batch

_BYTES_PER_PARAMETER = 16  # in float32: the weight, its gradient and two moments
_STATE_SHARE = 1 / 8  # of a device's memory, which leaves the rest to activations

Item = TypeVar("Item")

_AHEAD = 2


def choose_mesh(devices: Sequence[Any], parameters: int, heads: int, rows: int, capacity: int) -> MeshConfig:
    """Return the mesh that splits the model least, and only within a slice, since copies need the least traffic.

    Heads are split only if there are more devices than rows, and weights only as far as memory asks.
    """
    count, per_slice = len(devices), len(devices) // slice_count(devices)
    tensor = 1
    if rows < count and devices[0].platform != "cpu":
        tensor = next((n for n in divisors(math.gcd(per_slice, heads)) if rows % (count // n) == 0), 1)
    fsdp_sizes = divisors(per_slice // tensor)
    fsdp = next(
        (n for n in fsdp_sizes if _BYTES_PER_PARAMETER * parameters <= _STATE_SHARE * capacity * n * tensor),
        fsdp_sizes[-1],
    )
    return MeshConfig(count // fsdp // tensor, fsdp, tensor)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def slice_count(devices: Sequence[Any]) -> int:
    """Return the number of TPU slices or GPU nodes, which have fast links inside and a network between them."""
    attribute = "process_index" if _are_unnumbered_nodes(devices) else "slice_index"
    return len({getattr(device, attribute, 0) for device in devices})


def _are_unnumbered_nodes(devices: Sequence[Any]) -> bool:
    """Return True if each process holds a whole node of GPUs, and yet all of them claim to be in one slice.

    The devices that `plan` compiles for are like that, whereas in a real run each node is a slice.
    """
    processes = {getattr(device, "process_index", 0) for device in devices}
    slices = {getattr(device, "slice_index", 0) for device in devices}
    return devices[0].platform == "gpu" and len(slices) == 1 and len(devices) == GPUS_PER_NODE * len(processes)


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Return a mesh over all devices. Those that the config leaves over go to `data`, or to `fsdp` if `data` is set."""
    devices = jax.devices() if devices is None else devices
    sizes = mesh_sizes(config, len(devices))
    return Mesh(_arrange(list(sizes.values()), devices), tuple(sizes))


def mesh_sizes(config: MeshConfig, count: int) -> dict[str, int]:
    sizes = dataclasses.asdict(config)
    assigned = math.prod(size or 1 for size in sizes.values())
    free_axis = next((axis for axis in ROW_AXES if sizes[axis] is None), None)
    if count % assigned or (free_axis is None and assigned != count):
        settings = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size)
        raise UserError(
            f"{settings} does not fit the {count} device(s). "
            f"Make the mesh sizes multiply to {count}, or leave them unset."
        )
    if free_axis:
        sizes[free_axis] = count // assigned
    return {axis: size or 1 for axis, size in sizes.items()}


def _arrange(shape: list[int], devices: Sequence[Any]) -> np.ndarray:
    """Lay the devices out so that the slow links between slices go to the first axes, which communicate least."""
    if (slices := slice_count(devices)) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, process_is_granule=_are_unnumbered_nodes(devices), allow_split_physical_axes=True
    )


def platform_of(mesh: Mesh) -> str:
    return str(mesh.devices.flat[0].platform)


def describe_mesh(mesh: Mesh) -> str:
    devices = list(mesh.devices.flat)
    groups = {"hosts": len({device.process_index for device in devices}), "slices": slice_count(devices)}
    spread = "".join(f", {count} {name}" for name, count in groups.items() if count > 1)
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"{mesh.size} x {devices[0].device_kind} ({axes}){spread}"


def place(mesh: Mesh, read: Callable[[np.ndarray], Batch], rows: np.ndarray) -> Batch:
    """Return the global batch of these rows on the devices. Each host reads only its share."""
    layout = sharding.rows_sharding(mesh)
    return jax.tree.map(
        lambda local: jax.make_array_from_process_local_data(layout, local, (len(rows), *local.shape[1:])),
        read(rows[sharding.own_rows(mesh, len(rows))]),
    )


def prefetched(make: Callable[[int], Item], steps: Iterable[int]) -> Generator[Item, None, None]:
    pending: collections.deque[Future[Item]] = collections.deque()
    with ThreadPoolExecutor(1, thread_name_prefix="jbert-feed") as pool:
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
