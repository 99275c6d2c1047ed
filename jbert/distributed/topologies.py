"""Devices that exist only to be compiled for, from names such as v5e-256 or h100-16."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

from jbert.distributed.hardware import CHIPS, GIB, GPUS_PER_NODE, Chip, Gpu
from jbert.errors import UserError, first_line

# Left alone, libtpu asks the cloud's metadata server what machine this is, and reports its uptime.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_NO_TELEMETRY = "--enable_runtime_uptime_telemetry=false"

_FLAT = ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]
_CUBIC = ["2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16"]
_TWO_CORES = ("v4", "v5p", "tpu7x")  # their names count cores, two to a chip
_MEGACORE = ("v4", "v5p")  # their two cores make one device
_TPU_SIZES = {
    "v2": (8, 32, 128, 256, 512),
    "v3": (8, 32, 64, 128, 256, 512, 1024, 2048),
    "v4": (8, 16, 32, 64, *range(128, 8193, 128)),
    "v5p": (8, 16, 32, 64, *range(128, 12_289, 128)),
    "v5e": (1, 4, 8, 16, 32, 64, 128, 256),
    "v6e": (1, 4, 8, 16, 32, 64, 128, 256),
    "tpu7x": (2, 8, 16, 32, 64, *range(128, 18_433, 128)),
}
_GPU_MEMORY_SHARE = 0.75  # what JAX takes unless told otherwise


class Topology(NamedTuple):
    """Devices to compile for, and their memory."""

    chip: Chip
    platform: str
    devices: list[Any]
    capacity: int  # the bytes that a step may take on each


class NamedDevice(NamedTuple):
    """The part of a device that choosing a mesh looks at."""

    platform: str
    slice_index: int


def named_devices(name: str, slices: int) -> list[NamedDevice]:
    """Return stand-ins for any TPU type, a GPU that jbert knows, or `devices-N`. This needs no compiler."""
    kind, _, number = name.lower().replace("v5litepod", "v5e").rpartition("-")
    gpus = [kind for kind, chip in CHIPS.items() if chip.gpu]
    if not re.fullmatch(r"[1-9]\d{0,5}", number) or kind not in (*_TPU_SIZES, *gpus, "devices"):
        kinds = ", ".join([*_TPU_SIZES, *gpus]).replace("v5e", "v5litepod")
        raise UserError(f"There is no accelerator type {name}. Pass KIND-N with one of: {kinds}; or devices-N.")
    size = int(number)
    if kind in _TPU_SIZES and size not in _TPU_SIZES[kind]:
        nearest = sorted(sorted(_TPU_SIZES[kind], key=lambda other: abs(math.log(other / size)))[:2])
        stem = name.rpartition("-")[0]
        raise UserError(
            f"There is no accelerator type {name}. The nearest are {stem}-{nearest[0]} and {stem}-{nearest[1]}."
        )
    if kind not in _TPU_SIZES:
        node_size = size if size % GPUS_PER_NODE else GPUS_PER_NODE
        return [NamedDevice("gpu", number // node_size) for number in range(size * slices)]
    count = size // 2 if kind in _MEGACORE else size
    return [NamedDevice("tpu", number) for number in range(slices) for _ in range(count)]


def find_topology(name: str, slices: int) -> Topology:
    match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise UserError(f"There is no topology {name}. Pass CHIP-N, as in v5e-256, with one of: {', '.join(CHIPS)}.")
    kind, size, gpu = match[1], int(match[2]), CHIPS[match[1]].gpu
    return _gpus(kind, gpu, size, slices) if gpu else _tpus(kind, size, slices)


def _tpus(kind: str, size: int, slices: int) -> Topology:
    from jax.experimental import topologies

    cores, known_shapes = (2, _CUBIC) if kind in _TWO_CORES else (1, _FLAT)
    shapes = {math.prod(map(int, shape.split("x"))) * cores: shape for shape in known_shapes}
    if size not in shapes:
        raise UserError(f"jbert knows no {kind}-{size}. Choose from: {', '.join(f'{kind}-{n}' for n in shapes)}.")
    os.environ.update(_OFFLINE, LIBTPU_INIT_ARGS=f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {_NO_TELEMETRY}")
    options: dict[str, Any] = {"chip_config_name": "megacore"} if kind in _MEGACORE else {}
    options |= {"chips_per_host_bounds": (1, 1, 1)} if size == 1 else {}
    try:
        description = topologies.get_topology_desc(f"{kind}:{shapes[size]}", "tpu", num_slices=slices, **options)
    except RuntimeError as error:
        raise _no_compiler(kind, "tpu", error) from None
    return Topology(CHIPS[kind], "tpu", description.devices, int(CHIPS[kind].memory_gib * GIB))


def _gpus(kind: str, gpu: Gpu, count: int, slices: int) -> Topology:
    from jax.experimental import topologies

    nodes, per_node = -(-count // GPUS_PER_NODE), min(count, GPUS_PER_NODE)
    if nodes * per_node != count or slices > 1:
        raise UserError(
            f"GPUs come in nodes of {GPUS_PER_NODE}. Pass --topology={kind}-{nodes * per_node} and no --slices."
        )
    memory = int(CHIPS[kind].memory_gib * GIB)
    try:
        description = topologies.get_topology_desc(
            kind, "cuda", target_config=_target_config(gpu, memory), topology=f"{nodes}x1x{per_node}"
        )
    except RuntimeError as error:
        raise _no_compiler(kind, "cuda", error) from None
    share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", _GPU_MEMORY_SHARE))
    return Topology(CHIPS[kind], "gpu", description.devices, int(share * memory))


def _no_compiler(kind: str, extra: str, error: Exception) -> UserError:
    return UserError(
        f"There is no compiler for {kind} here ({first_line(error)}). "
        f"On Linux, run `uv sync --extra {extra}` or `pip install '.[{extra}]'` in the checkout. It needs no device."
    )


def _target_config(gpu: Gpu, memory: int) -> str:
    """Return a GpuTargetConfigProto, as text, with what XLA would otherwise ask the driver."""
    facts = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (gpu.shared_memory_kib - 1) * 1024,
        "shared_memory_per_core": gpu.shared_memory_kib * 1024,
        "core_count": gpu.cores,
        "fpus_per_core": gpu.lanes,
        "clock_rate_ghz": gpu.gigahertz,
        "l2_cache_size": gpu.cache_mib * 2**20,
        "memory_bandwidth": gpu.gigabytes_per_second * 10**9,
        "device_memory_size": memory,
        "cuda_compute_capability": f"{{ major: {gpu.compute_capability} }}",
    }
    device = " ".join(f"{name}: {value}" for name, value in facts.items())
    # Without a version, XLA takes CUDA to be 0.0 and leaves out the calls that need a later one.
    version = "major: 13" if importlib.util.find_spec("jax_cuda13_plugin") else "major: 12 minor: 9"
    cuda = f"runtime_version {{ {version} }}"
    return f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "{gpu.name}" {cuda}'
