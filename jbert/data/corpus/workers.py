"""Where a corpus's shards are worked on: in threads, in this machine's processes, or on a Ray cluster.

A job is a plain function whose results are files that appear whole, so it may be run twice. Ray does the scheduling.
"""

import concurrent.futures
import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jbert.errors import StoppedError, UserError, first_line, require_extra
from jbert.version import VERSION

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Job = Callable[[Any], Any]
Submit = Callable[[Any], Future[Any]]

SMALLEST_FOR_PROCESSES = 2_000_000  # bytes; less is done before they would have started

# jbert asks nothing of the internet, and under `uv run` Ray would send the whole working folder to the workers.
_RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_SECONDS_TO_CONNECT = 10


class Workers(NamedTuple):
    """A pool that is running."""

    size: Callable[[], int]  # which on a cluster may change
    submitter: Callable[[Job], Submit]

    def run(self, job: Job, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Yield each item with its result, as they finish. Only a few more are under way than there are workers."""
        submit, max_pending = self.submitter(job), 0
        pending: dict[Future[Any], Item] = {}

        def next_results() -> Iterator[tuple[Item, Any]]:
            for future in concurrent.futures.wait(pending, return_when=concurrent.futures.FIRST_COMPLETED).done:
                if isinstance(result := future.result(), _Refusal):
                    raise result.kind(result.message)
                yield pending.pop(future), result

        try:
            for item in items:
                pending[submit(item)] = item
                while len(pending) >= max_pending and len(pending) >= (max_pending := 2 * self.size()):
                    yield from next_results()
        except UserError:  # from making the items; let the work under way finish, as it is kept
            concurrent.futures.wait(pending)
            raise
        while pending:
            yield from next_results()


class Pool(NamedTuple):
    """Which workers to start."""

    workers: int | None = None  # on this machine; by default one for each core
    cluster: str | None = None
    in_threads: bool = False  # for a Python caller, whose script a new process would run again

    @contextlib.contextmanager
    def started(self, size: int, marker: Path) -> Iterator[Workers]:
        """Start workers for `size` bytes of input. `marker` is a file in the output, which every worker must see."""
        count = self.workers or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
        if self.cluster:
            pool = _ray(self.cluster, marker)
        elif self.in_threads or count == 1 or size < SMALLEST_FOR_PROCESSES:
            pool = _threads(count or 1)
        else:
            pool = _processes(count or 1)
        with pool as workers:
            yield workers


class _Refusal(NamedTuple):
    """An error that needs no traceback, in a form that any pool carries unchanged."""

    kind: type[Exception]
    message: str


@functools.lru_cache(maxsize=1)
def _unpacked(job: bytes) -> Job:
    """Unpickle a job once for each worker, as it may hold a tokenizer. The bytes come from this command only."""
    unpacked: Job = pickle.loads(job)
    return unpacked


def _work(job: bytes, item: Any) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a worker has one core
    try:
        return _unpacked(job)(item)
    except (UserError, StoppedError, OSError) as error:
        return _Refusal(
            next(kind for kind in (UserError, StoppedError, OSError) if isinstance(error, kind)), str(error)
        )


@contextlib.contextmanager
def _threads(count: int) -> Iterator[Workers]:
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that the number of workers is the number of cores used
    pool = concurrent.futures.ThreadPoolExecutor(count)
    try:
        yield Workers(lambda: count, lambda job: lambda item: pool.submit(job, item))
    finally:
        pool.shutdown(cancel_futures=True)
        del os.environ["TOKENIZERS_PARALLELISM"]
        os.environ.update({} if before is None else {"TOKENIZERS_PARALLELISM": before})


@contextlib.contextmanager
def _processes(count: int) -> Iterator[Workers]:
    context = multiprocessing.get_context("spawn")
    reading_end, writing_end = context.Pipe(duplex=False)
    pool = concurrent.futures.ProcessPoolExecutor(count, context, _end_with, (reading_end,))

    def submitter(job: Job) -> Submit:
        packed = pickle.dumps(job)
        return lambda item: pool.submit(_work, packed, item)

    try:
        yield Workers(lambda: count, submitter)
    except BrokenProcessPool:
        raise StoppedError(
            "A worker was killed, perhaps for want of memory. The same command resumes, also with fewer --workers."
        ) from None
    finally:
        writing_end.close()
        pool.shutdown(cancel_futures=True)


def _end_with(pipe: multiprocessing.connection.Connection) -> None:
    """Make this worker exit when the pipe closes, which happens when the command ends or is killed."""

    def wait() -> None:
        pipe.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


@contextlib.contextmanager
def _ray(address: str, marker: Path) -> Iterator[Workers]:
    os.environ.update(_RAY_SETTINGS | {name: os.environ[name] for name in _RAY_SETTINGS if name in os.environ})
    ray = require_extra("ray", "ray", "--cluster, on every machine,")
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address} ({first_line(error)}). "
            "Run this on one of its machines, with --cluster=auto or the head's HOST:PORT."
        ) from None
    remote, origin = ray.remote(_work_on_cluster), (VERSION, os.getcwd(), str(marker))

    def count() -> int:
        return max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def submitter(job: Job) -> Submit:
        shared = ray.put(pickle.dumps(job))
        return lambda item: remote.remote(origin, shared, item).future()

    log.info(f"Working on {count():,} core(s) of {sum(node['Alive'] for node in ray.nodes()):,} machine(s).")
    try:
        yield Workers(count, submitter)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:  # after Ray's own three retries
        raise StoppedError(f"The cluster has lost a task ({first_line(error)}). The same command resumes.") from None
    finally:
        ray.shutdown()


def _work_on_cluster(origin: tuple[str, str, str], job: bytes, item: Any) -> Any:
    from jbert.storage.files import to_path

    (version, folder, marker), host = origin, socket.gethostname()
    if version != VERSION:
        return _Refusal(UserError, f"{host} has jbert {VERSION}, and this machine {version}. Install the same on all.")
    with contextlib.suppress(FileNotFoundError):  # it is not needed if all paths are in buckets
        os.chdir(folder)
    if not to_path(marker).exists():
        return _Refusal(UserError, f"{host} does not see {marker}. Pass an --output on gs://, or one that all mount.")
    return _work(job, item)
