"""Send each logged line to Weights & Biases or MLflow. A tracker that fails or hangs never holds up the run."""

import contextlib
import dataclasses
import logging
import math
import os
import queue
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from jbert.config import Config, TrainConfig
from jbert.config.convert import flatten
from jbert.errors import check_extra, first_line
from jbert.storage.buckets import is_remote
from jbert.storage.files import read_json, write_json
from jbert.training.records import Line

log = logging.getLogger(__name__)

_IDS = "trackers.json"
_SECONDS_TO_FINISH = 60
_SECONDS_TO_RETRY = 60


class _Tracker(Protocol):
    id: str

    def log(self, line: Line) -> None: ...

    def finish(self, has_failed: bool) -> None: ...


class _Wandb:
    def __init__(self, project: str, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.id, (entity, _, project) = earlier_id or uuid.uuid4().hex[:12], project.rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=self.id,
            name=folder.name,
            dir=os.environ.get("WANDB_DIR") or (tempfile.gettempdir() if is_remote(folder) else folder),
            config=settings,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, login_timeout=_SECONDS_TO_RETRY),
        )
        # A resumed run may repeat steps, and wandb's built-in step counter cannot go back.
        self._run.define_metric("*", step_metric="step")

    def log(self, line: Line) -> None:
        self._run.log(line)

    def finish(self, has_failed: bool) -> None:
        self._run.finish(int(has_failed))


class _Mlflow:
    def __init__(self, experiment: str, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        if earlier_id:
            self.id = earlier_id
            self._client.update_run(self.id, "RUNNING")
            return
        existing = self._client.get_experiment_by_name(experiment)
        experiment_id = existing.experiment_id if existing else self._client.create_experiment(experiment)
        self.id = self._client.create_run(experiment_id, run_name=folder.name).info.run_id
        params = [mlflow.entities.Param(key, str(value)[:500]) for key, value in settings.items()]
        self._client.log_batch(self.id, params=params)

    def log(self, line: Line) -> None:
        now = int(1000 * time.time())
        metrics = [
            self._entities.Metric(re.sub(r"[^\w/.-]", "_", name.replace("@", "_at_")), value, now, line["step"])
            for name, value in line.items()
            if name != "step"
        ]
        self._client.log_batch(self.id, metrics=metrics)

    def finish(self, has_failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


# Each name is that of a config key, an extra and a module.
TRACKERS: dict[str, Callable[..., _Tracker]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def require_trackers(config: TrainConfig) -> None:
    for name in TRACKERS:
        if getattr(config, name):
            check_extra(name, name, f"train.{name}")


class _Sender(threading.Thread):
    """A thread that makes all calls to one tracker. A line that it could not send is retried with a later one."""

    _ids_lock = threading.Lock()

    def __init__(self, tracker: str, config: Config, folder: Path, is_resumed: bool) -> None:
        super().__init__(name=tracker, daemon=True)
        self.lines: queue.SimpleQueue[Line | None] = queue.SimpleQueue()  # None marks the end
        self.has_failed = False
        self._config, self._folder, self._is_resumed = config, folder, is_resumed
        self._tracker: _Tracker | None = None

    def run(self) -> None:
        unsent: list[Line] = []
        failed_at, is_last = -math.inf, False
        while not is_last:
            line = self.lines.get()
            if not (is_last := line is None):
                unsent.append({name: value for name, value in (line or {}).items() if value is not None})
                if time.monotonic() - failed_at < _SECONDS_TO_RETRY:
                    continue
            try:
                self._tracker = self._tracker or self._open()
                while unsent:
                    self._tracker.log(unsent[0])
                    del unsent[0]
                if is_last:
                    self._tracker.finish(self.has_failed)
            except (Exception, SystemExit) as error:  # no failure of a tracker may end the run
                if is_last:
                    log.warning(f"{self.name} lacks {len(unsent):,} line(s), which are in metrics.jsonl.")
                elif failed_at == -math.inf:
                    log.warning(f"{self.name} has failed, and the run goes on without it for now: {first_line(error)}")
                failed_at = time.monotonic()

    def _open(self) -> _Tracker:
        project, path = getattr(self._config.train, self.name), self._folder / _IDS
        key, settings = f"{self.name}:{project}", flatten(dataclasses.asdict(self._config))
        earlier_id = read_json(path).get(key) if self._is_resumed and path.is_file() else None
        tracker = TRACKERS[self.name](project, self._folder, settings, earlier_id)
        with self._ids_lock:
            write_json(path, (read_json(path) if path.is_file() else {}) | {key: tracker.id})
        return tracker


@contextlib.contextmanager
def tracking(config: Config, folder: Path, is_resumed: bool) -> Iterator[Callable[[Line], None]]:
    """Yield a function that sends a line to every tracker. A resumed run continues the trackers' earlier runs."""
    senders = [_Sender(name, config, folder, is_resumed) for name in TRACKERS if getattr(config.train, name)]

    def send(line: Line | None) -> None:
        for sender in senders:
            sender.lines.put(line)

    for sender in senders:
        sender.start()
    try:
        yield send
    except BaseException:
        for sender in senders:
            sender.has_failed = True
        raise
    finally:
        send(None)
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for sender in senders:
            sender.join(max(deadline - time.monotonic(), 0))
            if sender.is_alive():
                log.warning(f"{sender.name} is not answering, and may lack some lines. All are in metrics.jsonl.")
