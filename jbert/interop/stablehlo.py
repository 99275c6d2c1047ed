"""A model as a StableHLO program with its weights inside, for any batch and length."""

from pathlib import Path

import jax
import numpy as np

from jbert.models.network import Network
from jbert.storage.files import write_bytes
from jbert.types import Params

PROGRAM = "model.mlirbc"  # MLIR bytecode, for any StableHLO consumer
FOR_JAX = "model.jax"  # the same, with the calling convention that `jax.export.deserialize` needs


def write(folder: Path, network: Network, params: Params) -> None:
    def model(input_ids: jax.Array, attention_mask: jax.Array, token_type_ids: jax.Array) -> object:
        return network.apply({"params": params}, input_ids, attention_mask, token_type_ids)

    shape = jax.export.symbolic_shape("batch, length", constraints=[f"length <= {network.architecture.max_positions}"])
    rows = jax.ShapeDtypeStruct(shape, np.int32)
    exported = jax.export.export(jax.jit(model), platforms=("cpu", "cuda", "rocm", "tpu"))(rows, rows, rows)
    write_bytes(folder / PROGRAM, exported.mlir_module_serialized)
    write_bytes(folder / FOR_JAX, bytes(exported.serialize()))
