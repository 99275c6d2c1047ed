"""Which device holds what. The model knows nothing of this."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jbert.config import MeshConfig, ModelConfig
from jbert.errors import UserError

_ROW_AXES = ("data", "fsdp")

# The kernel axis that the tensor mesh axis splits, paired so that each block needs one all-reduce.
_TENSOR_AXIS = {"query": 1, "key": 1, "value": 1, "output": 0, "expand": 1, "contract": 0}


def make_mesh(config: MeshConfig) -> Mesh:
    """A mesh over all devices. Those that the config leaves over go to `data`, or to `fsdp` if `data` is set."""
    count = jax.device_count()
    sizes = dataclasses.asdict(config)
    given = math.prod(size or 1 for size in sizes.values())
    free_axis = next((axis for axis in _ROW_AXES if sizes[axis] is None), None)
    if count % given or (free_axis is None and given != count):
        settings = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size)
        raise UserError(
            f"{settings} does not fit the {count} device(s) that JAX found. "
            f"Make the mesh sizes multiply to {count}, or leave them unset."
        )
    if free_axis:
        sizes[free_axis] = count // given
    return jax.make_mesh(tuple(size or 1 for size in sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def with_platform_defaults(config: ModelConfig, platform: str) -> ModelConfig:
    on_cpu = platform == "cpu"
    return dataclasses.replace(
        config,
        precision=config.precision or ("float32" if on_cpu else "bfloat16"),
        scan=not on_cpu if config.scan is None else config.scan,
        remat=config.remat or ("off" if on_cpu else "attention"),
    )


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in _ROW_AXES)


def rows_sharding(mesh: Mesh, leading_axes: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * leading_axes, _ROW_AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def with_state_shardings(shapes: Any, mesh: Mesh) -> Any:
    """Give every shape in a tree of parameters, or of optimizer state that mirrors them, its sharding."""

    def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axes: list[str | None] = [None] * leaf.ndim
        if leaf.ndim > 1:
            tensor_axis = _TENSOR_AXIS.get(jax.tree_util.keystr(path[-2:-1], simple=True))
            if tensor_axis is not None and leaf.shape[tensor_axis] % mesh.shape["tensor"] == 0:
                axes[tensor_axis] = "tensor"
            free = [axis for axis, size in enumerate(leaf.shape) if not axes[axis] and size % mesh.shape["fsdp"] == 0]
            if free:
                axes[max(free, key=lambda axis: leaf.shape[axis])] = "fsdp"
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    return jax.tree.map_with_path(place, shapes)
