"""`jbert.fit` and `jbert.load`."""

import os
from collections.abc import Mapping
from typing import Any, get_args

from ml_collections import ConfigDict

from jbert.api.model import Model
from jbert.api.weights import load_weights
from jbert.config.convert import to_config
from jbert.config.loading import read_config
from jbert.config.sections import Precision
from jbert.errors import UserError
from jbert.files import to_path
from jbert.progress import logging_shown


def load(
    model: str | os.PathLike[str], step: int | None = None, part: str | None = None, precision: Precision | None = None
) -> Model:
    """A work directory's best or newest checkpoint, or that of `step`; or a Hugging Face folder or hub name."""
    if precision not in (None, *get_args(Precision)):
        raise UserError(f"precision cannot be {precision!r}. Choose from: {', '.join(get_args(Precision))}.")
    with logging_shown():
        return Model(load_weights(model, step, part), precision)


def fit(config: ConfigDict | Mapping[str, Any] | str | os.PathLike[str], workdir: str | os.PathLike[str]) -> Model:
    """Train, or resume, as `jbert train` does. `config` comes from `load_config`, or is what that takes."""
    from jbert.api import fit as training

    if isinstance(config, str | os.PathLike):
        checked = read_config(os.fspath(config), {})
    else:
        checked = to_config(config.to_dict() if isinstance(config, ConfigDict) else config)
    checked.require_inputs()
    with logging_shown():
        training.fit(checked, to_path(workdir))
    return load(workdir)
