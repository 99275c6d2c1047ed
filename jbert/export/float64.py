"""Run a function that is written for float32 in float64, by following its operations one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

_TYPE_KEYS = ("dtype", "new_dtype", "preferred_element_type")
_CONTROL_FLOW = ("scan", "while", "cond")


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    with jax.enable_x64(True):
        outputs = jax.device_get(jax.jit(lambda inputs: _follow(program, inputs))(jax.tree.leaves(arguments)))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _widened(dtype: Any) -> Any:
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def _follow(program: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any, widen: bool = True) -> Any:
        value, dtype = variable.val if isinstance(variable, Literal) else values[variable], variable.aval.dtype
        return jnp.asarray(value, _widened(dtype) if widen else dtype)

    for step in jaxpr.eqns:
        primitive, options = step.primitive, step.params
        if primitive.name in _CONTROL_FLOW:  # whose bodies stay in float32
            results = primitive.bind(*(read(variable, widen=False) for variable in step.invars), **options)
        elif called := options.get("jaxpr") or options.get("call_jaxpr"):
            results = _follow(called, list(map(read, step.invars)))
        else:
            types = {key: _widened(options[key]) for key in _TYPE_KEYS if key in options}
            results = primitive.bind(*map(read, step.invars), **options | types)
        values.update(zip(step.outvars, results if primitive.multiple_results else [results], strict=True))
    return list(map(read, jaxpr.outvars))
