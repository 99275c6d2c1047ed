"""What jbert knows of the hardware: each accelerator's figures and compiler options, and the links between nodes.

NCCL has no call that tells which transport it chose, so the links are found by looking at the machine.
"""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

GIB = 2**30
GPUS_PER_NODE = 8

# The tokens that a chip needs in a step to hide its traffic. A weight costs 6 operations for each token and 6 bytes of
# traffic for each step, and these chips do about this many operations while their links carry one byte.
BUSY_TOKENS = 2048

Options = dict[str, bool | int]

# These let the collectives of a sharded step run while the chip computes. A TPU gets only those that Google's MaxText
# sets on that generation.
_ASYNC_GATHER: Options = {"xla_enable_async_all_gather": True}
_OVERLAP_BETWEEN_SLICES: Options = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
# For v5e alone: libtpu refuses the fusion on v5p and v6e, and with the last option it has given NaN on v6e.
_FUSED_COLLECTIVES: Options = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_GRADIENT_TRANSFER_BYTES = 32 * 2**20
_GPU_OPTIONS: Options = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # The plain estimate starts transfers earlier than the analytical one does, which hides more of them.
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
    # cuBLAS adds the bias inside the product, and a merged query, key and value would be copied apart again.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
}

_RDMA_DEVICES = Path("/dev/infiniband")


class Gpu(NamedTuple):
    """The figures of a GPU that XLA asks the driver for, and that the cost model needs."""

    name: str
    compute_capability: int
    cores: int
    lanes: int  # in each core
    shared_memory_kib: int
    cache_mib: int
    gigahertz: float
    gigabytes_per_second: int
    link_gigabytes_per_second: int  # of NVLink, each way


class Chip(NamedTuple):
    """One kind of accelerator."""

    kind: str  # a pattern for JAX's `device_kind`
    teraflops: float  # the peak for dense bfloat16 products
    memory_gib: float
    options: Options
    gpu: Gpu | None = None


CHIPS = {
    "v4": Chip(r"TPU v4$", 275, 32, _ASYNC_GATHER),
    "v5e": Chip(r"TPU v5(e| lite)", 197, 16, _ASYNC_GATHER | _OVERLAP_BETWEEN_SLICES | _FUSED_COLLECTIVES),
    "v5p": Chip(r"TPU v5p?$", 459, 95, _ASYNC_GATHER | _OVERLAP_BETWEEN_SLICES),
    "v6e": Chip(r"TPU v6(e| lite)", 918, 32, _ASYNC_GATHER | {"xla_tpu_scoped_vmem_limit_kib": 98_304}),
    "tpu7x": Chip(r"TPU7x$", 1155, 96, {}),  # half a chip, as JAX makes a device of each of its two cores
    "a100": Chip(r"NVIDIA A100", 312, 80, {}, Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 164, 40, 1.41, 2039, 300)),
    "h100": Chip(r"NVIDIA H100 80GB", 989, 80, {}, Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 228, 50, 1.98, 3352, 450)),
    "h200": Chip(r"NVIDIA H200$", 989, 140, {}, Gpu("NVIDIA H200", 9, 132, 128, 228, 50, 1.98, 4800, 450)),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.match(chip.kind, device_kind)), None)


def compiler_options(device_kind: str, devices: int = 1) -> Options:
    """Return the train step's compiler options, without those that the user has set as XLA flags."""
    chip = chip_of(device_kind)
    options = chip.options if chip else {}
    if device_kind.startswith("NVIDIA"):
        # XLA counts a device's share, and would by itself join all gradients into a few transfers at the very end.
        options = _GPU_OPTIONS | {"xla_gpu_reduce_scatter_combine_threshold_bytes": _GRADIENT_TRANSFER_BYTES // devices}
    flags = re.findall(r"--(\w+)", " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")))
    return {name: value for name, value in options.items() if name not in flags}


class Transport(NamedTuple):
    """What carries the gradients between nodes, as far as this host shows before the first step."""

    description: str
    fix: str | None = None  # only for TCP


def nccl_transport() -> Transport:
    """Return the transport that this host's settings, libraries and devices leave to NCCL.

    Only TCP is ever certain, as NCCL passes over a plugin that fails to start and a port that is down.
    """
    network, plugin = os.environ.get("NCCL_NET", ""), os.environ.get("NCCL_NET_PLUGIN", "")
    if network.lower() == "socket":
        return Transport(f"TCP, as NCCL_NET={network}", "Unset NCCL_NET.")
    if network:
        return Transport(f"{network}, as NCCL_NET asks")
    if plugin.lower() != "none" and (plugin or _can_load("libnccl-net.so")):
        return Transport(f"the plugin {plugin or 'libnccl-net.so'}, if it starts (NCCL_DEBUG=INFO tells)")
    if os.environ.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        return Transport("TCP, as NCCL_IB_DISABLE is set", "Unset NCCL_IB_DISABLE.")
    if not (devices := list(_RDMA_DEVICES.glob("uverbs*"))):
        fix = "Use nodes with InfiniBand or RoCE, and give a container their devices; see docs/launch.md."
        return Transport("TCP, as this host shows no RDMA device", fix)
    if not _can_load("libibverbs.so.1"):
        return Transport("TCP, as libibverbs is missing", "Install the packages libibverbs1 and ibverbs-providers.")
    return Transport(f"RDMA on {len(devices)} device(s), if their ports are up (NCCL_DEBUG=INFO tells)")


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
