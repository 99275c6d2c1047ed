"""The processes of one run: how they find each other, agree, and end together. With one host, all this is trivial."""

import atexit
import contextlib
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, NoReturn

import jax

from jbert.distributed.control import ControlChannel, Place
from jbert.errors import EXIT_FAILED, EXIT_RUN_AGAIN, ServiceError, UserError, first_line, message_and_status

_HEARTBEAT_SECONDS = 600  # JAX's own watch for a frozen process. It aborts without a word, so the watchdog comes first.
_SECONDS_FOR_NEWS = 1
_LOST_HOST = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED)\b|(?i:gloo|nccl|connection (reset|closed)|slice failure)"
)

_ALONE = Place("", 1, 0)
_channel: ControlChannel | None = None
_ending = threading.Lock()  # held by the thread that says why this process ends


def place_from_flags(coordinator: str | None, hosts: int | None, index: int | None) -> Place | None:
    if hosts == 1 and not index:
        return _ALONE
    if (coordinator, hosts, index) == (None, None, None):
        return None
    if coordinator is None or hosts is None or index is None:
        raise UserError("--coordinator, --hosts and --host-index go together. Pass all three, or none.")
    if not (port := re.fullmatch(r".+:(\d+)", coordinator)) or not 0 < int(port[1]) < 2**16:
        raise UserError(f"--coordinator={coordinator} needs a port. Pass host 0's address, as in 10.0.0.2:8476.")
    if not 0 <= index < hosts:
        raise UserError(f"--host-index={index} is not one of {hosts} hosts. Number them from 0 to {hosts - 1}.")
    return Place(coordinator, hosts, index)


def detect_place(timeout: int) -> Place:
    """Return the place that Slurm or a TPU VM gives. JAX asks the metadata server only if there are TPU chips."""
    from jax._src import clusters

    # An interactive shell inside an allocation inherits the job's count of tasks, but not a step's.
    under_slurm = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    # In the order that JAX declares them. A GKE pod also sees the metadata of the GCE machine under it.
    candidates = [clusters.SlurmCluster] if under_slurm else [clusters.GkeTpuCluster, clusters.GceTpuCluster]
    with _reporting_metadata_outages():
        cluster = next((candidate for candidate in candidates if candidate.is_env_present()), None)
        if cluster is None or cluster.get_process_count() == 1:
            return _ALONE
        try:
            address = cluster.get_coordinator_address(timeout, os.environ.get("JAX_COORDINATOR_PORT"))
        except RuntimeError as error:  # its name does not resolve until its pod has started
            raise ServiceError("Host 0", error) from None
        return Place(address, cluster.get_process_count(), cluster.get_process_id())


@contextlib.contextmanager
def _reporting_metadata_outages() -> Iterator[None]:
    """Raise `ServiceError` if the metadata server fails. JAX would read its error page as a list of one host."""
    from jax._src.clusters import cloud_tpu_cluster

    get_metadata = cloud_tpu_cluster.get_metadata

    def get_checked_metadata(key: str) -> tuple[str, int]:
        try:
            text, status = get_metadata(key)
            if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise ConnectionError(f"status {status} for {key}")
        except OSError as error:
            raise ServiceError("The cloud's metadata server", error) from None
        return text, status

    cloud_tpu_cluster.get_metadata = get_checked_metadata
    try:
        yield
    finally:
        cloud_tpu_cluster.get_metadata = get_metadata


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Return this task's share of the GPUs that it sees. JAX alone would give it one, and leave the others idle."""
    visible = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if not visible or "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # such as 8(x3),4
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))][int(environment["SLURM_NODEID"])]
    if len(visible) < tasks or "SLURM_GPUS_PER_TASK" in environment:  # Slurm has already assigned them
        return None
    per_task, task = len(visible) // tasks, int(environment["SLURM_LOCALID"])
    return list(range(task * per_task, (task + 1) * per_task))


def join(place: Place | None, timeout: int) -> None:
    """Meet the other hosts, if there are any, and start JAX's distributed runtime."""
    global _channel
    place = place or detect_place(timeout)
    if place.hosts == 1:
        return
    _channel = ControlChannel(place, timeout, _end_with_news)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM away from the loop
    jax.distributed.initialize(
        place.coordinator,
        place.hosts,
        place.number,
        local_device_ids=slurm_gpus(os.environ),
        cluster_detection_method="deactivate",
        coordinator_bind_address=place.coordinator if place.on_loopback else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    atexit.register(_channel.leave)
    if not is_first():
        logging.getLogger("jbert").setLevel(logging.ERROR)


def is_first() -> bool:
    """Return True on the host that writes the logs and records."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Wait for all hosts, and return each one's JSON value, the first host's first."""
    if not _channel:
        if jax.process_count() > 1:
            raise UserError("JAX spans several hosts, which jbert has not met. Run `jbert train` on each of them.")
        return [value]
    # On TPUs, JAX numbers the hosts by their place in the slice, whatever index they were started with.
    return [value for _, value in sorted(_channel.gather([jax.process_index(), value]), key=lambda pair: pair[0])]


def name() -> str:
    return _channel.name if _channel else "this host"


def pulse(is_busy: bool) -> dict[str, bool | None]:
    """Tell the other hosts that this one is alive, and return what they have said, as `ControlChannel.pulse` does."""
    return _channel.pulse(is_busy) if _channel else {}


def require_same(what: str, facts: Mapping[str, Any], fix: str) -> None:
    (first_name, first), *others = gather([name(), facts])
    for other_name, other in others:
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            listed = "".join(f"\n  {key}: {first.get(key)} and {other.get(key)}" for key in keys)
            raise UserError(f"{first_name} and {other_name} differ in their {what}:{listed}\n{fix}")


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Tell the other hosts to exit, and why, if the block fails on this one. They would otherwise wait for it."""
    try:
        yield
    except BaseException as error:
        if _channel:
            time.sleep(_SECONDS_FOR_NEWS)  # a step or a save fails when a host is lost, which is then the true cause
            # A machine that has vanished is noticed only after half a minute, and its collectives fail sooner.
            is_lost_host = isinstance(error, jax.errors.JaxRuntimeError) and _LOST_HOST.search(str(error))
            unexpected = f"error: {first_line(error)}", EXIT_RUN_AGAIN if is_lost_host else EXIT_FAILED
            message, status = message_and_status(error) or unexpected
            _ending.acquire()
            _channel.report(f"{message} [from {name()}]", status)
            atexit.register(_exit, status)  # before JAX's shutdown, which would wait for the other hosts
        raise


def end_all(news: str, status: int) -> None:
    """End this process and the other hosts' at once, from any thread."""
    if _channel:
        _channel.report(news, status)
    _end_with_news(news, status)


def _end_with_news(news: str, status: int) -> None:
    """Print the news and exit at once, as the main thread may be inside a collective that will never end."""
    with _ending:
        print(news, file=sys.stderr)
        _exit(status)


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    if _channel and not _channel.place.number:
        time.sleep(_SECONDS_FOR_NEWS)  # JAX aborts the others as soon as its coordinator is gone
    os._exit(status)
