"""Asynchronous Orbax checkpoints of the train state."""

import contextlib
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from jbert.errors import UserError, first_line
from jbert.types import Params, TrainState


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    def __init__(self, folder: Path, keep: int | None = None) -> None:
        """Without `keep`, the folder is only read, which is safe while a run writes to it."""
        self._folder = folder.resolve()
        writes = keep is not None
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, create=writes, cleanup_tmp_directories=writes)
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is copied off the devices. A failed write is raised by the next call, or on exit."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(self, step: int, shapes: TrainState) -> TrainState:
        """The state, laid out as `shapes` asks and not as it was saved."""
        items = self._restore(step, _items(shapes))
        return TrainState(params=items["params"], **items["training"])

    def restore_params(self, step: int, shapes: Params) -> Params:
        """The parameters alone, in host memory."""
        on_host = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
        target = jax.tree.map(lambda shape: jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=on_host), shapes)
        return jax.tree.map(np.asarray, self._restore(step, {"params": target})["params"])

    def _restore(self, step: int, shapes: dict[str, Any]) -> Any:
        items = {name: ocp.args.StandardRestore(tree) for name, tree in shapes.items()}
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, the bare Exception among them
            raise UserError(
                f"The checkpoint {self._folder / str(step)} cannot be read ({first_line(error)}). "
                "Move that folder elsewhere to go on from the one before it."
            ) from None


def _items(state: TrainState) -> dict[str, Any]:
    """The parameters are an item of their own, so that an export reads a third of the checkpoint."""
    rest = state._asdict()
    return {"params": rest.pop("params"), "training": rest}
