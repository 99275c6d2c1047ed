"""The work directory: what it holds, and whether a config may go on with it. docs/formats.md describes the files."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jbert.config import Config
from jbert.config.convert import flatten, to_config
from jbert.errors import UserError
from jbert.files import is_vacant, read_versioned, write_json
from jbert.tokenizer import Tokenizer, load_tokenizer
from jbert.tokenizer.loading import TOKENIZER_FOLDER

log = logging.getLogger(__name__)

FORMAT = 1

# These say how a run is carried out and watched, not what it learns. The `data` keys are paths and reading options:
# what they lead to is compared instead, by content.
_FREE_TO_CHANGE = (
    "mesh.",
    "model.scan",
    "model.remat",
    "train.micro_batches",
    "train.log_every",
    "train.eval_",
    "train.save_every",
    "train.keep_checkpoints",
    "train.max_skipped_in_a_row",
    "train.require_accelerator",
    "data.train",
    "data.eval",
    "data.tokenizer",
    "data.encoding",
    "data.layout",
    "data.text_field",
    "data.skip_bad_records",
    "data.drop_duplicates",
)


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._record = path / "run.json"

    @property
    def has_run(self) -> bool:
        return self._record.is_file()

    @property
    def has_checkpoint(self) -> bool:
        return any(entry.name.isdigit() for entry in self.checkpoints.glob("*"))

    def config(self) -> Config:
        return to_config(self._read()["config"])

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.path / TOKENIZER_FOLDER)
        tokenizer.name = self._read()["tokenizer"]
        return tokenizer

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the directory against a second run. The system lets go of the lock if this process dies."""
        if not self.has_run and not is_vacant(self.path):
            raise UserError(f"{self.path} holds files and is not a work directory. Pass another --workdir.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or pass another --workdir.") from None
        with lock:
            yield

    def check_config(self, config: Config) -> None:
        if not self.has_checkpoint:
            return
        before, now = (flatten(dataclasses.asdict(side)) for side in (self.config(), config))
        changed = [key for key in now if before[key] != now[key] and not key.startswith(_FREE_TO_CHANGE)]
        if changed == ["train.steps"] and now["train.steps"] > before["train.steps"]:
            log.warning(
                f"train.steps grows from {before['train.steps']:,} to {now['train.steps']:,}. "
                "From here on, the learning rate and the phases are those of the longer run."
            )
        elif changed:
            self._refuse([f"{key}: {before[key]} there, {now[key]} now" for key in changed])

    def begin(self, config: Config, tokenizer: Tokenizer, corpora: list[str]) -> None:
        """Record the run. `corpora` identifies the training tokens. A run with no checkpoint yet is started over."""
        resumes = self.has_checkpoint
        if resumes and (before := self.tokenizer()).fingerprint != tokenizer.fingerprint:
            self._refuse([f"the tokenizer: {before} there, {tokenizer} now"])
        if resumes and self._read()["corpora"] != corpora:
            paths = [",".join(side.data.train) for side in (self.config(), config)]
            self._refuse([f"the training text, or what is held out of it: {paths[0]} as it was then, {paths[1]} now"])
        record = {"config": dataclasses.asdict(config), "tokenizer": tokenizer.name, "corpora": corpora}
        write_json(self._record, {"format": FORMAT, **record})
        if not resumes:
            tokenizer.save(self.path / TOKENIZER_FOLDER)

    def _read(self) -> dict[str, Any]:
        if not self.has_run:
            raise UserError(f"{self.path} has no run.json, so it is not a work directory. Pass the run's --workdir.")
        return read_versioned(self._record, FORMAT)

    def _refuse(self, differences: list[str]) -> None:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise UserError(
            f"{self.path} holds a different run:{listed}\nPass another --workdir, or put these back as they were."
        )
