"""What NCCL can use between GPU nodes. It has no call that tells its choice, so this looks where NCCL looks."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

_RDMA_DEVICES = Path("/dev/infiniband")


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
