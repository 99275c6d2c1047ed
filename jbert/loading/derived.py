"""A model made out of another: grown for longer texts, or cut down to a student."""

import dataclasses

import numpy as np

from jbert.config import Architecture, GrowConfig
from jbert.errors import UserError
from jbert.families import family_named, family_of, moved_to
from jbert.loading.weights import Weights
from jbert.models.derive import adapted, with_blocks
from jbert.types import Params

# Moving to another family may change these keys, as the weights can be adapted to them.
_ADAPTABLE = ("family", "global_tokens", "mlm_activation")


def grown(weights: Weights, config: GrowConfig) -> Weights:
    if config == GrowConfig():
        return weights
    before = weights.network.architecture
    if before.decoder_layers and before.has_position_table:
        raise UserError(f"{weights.name} is a BART, whose positions cannot grow. Unset the `grow` keys.")
    shape = dataclasses.replace(before, **{key: value for key, value in vars(config).items() if value})
    if before.rotary_base:  # the windowed layers keep their base
        shape = dataclasses.replace(shape, window_rotary_base=before.window_rotary_base or before.rotary_base)
    moved = moved_to(shape, config.family or family_of(before).model_type)
    shape = dataclasses.replace(shape, **{key: getattr(moved, key) for key in _ADAPTABLE})
    family = family_named(str(shape.family))
    if unsupported := family.unsupported_setting(shape):
        raise UserError(
            f"{weights.name} cannot grow into such a {family.model_type}, which would need another {unsupported[0]}. "
            "Change the `grow` section, or pass another init."
        )
    return _reshaped(weights, shape, weights.params)


def student_of(teacher: Weights, layers: int | None) -> Weights:
    """Return a student, half as deep by default, with layers taken at even distances from the first to the last."""
    shape = teacher.network.architecture
    layers = layers or -(-shape.layers // 2)
    if layers > shape.layers:
        raise UserError(f"The teacher has {shape.layers} layers. Set pretrain.student_layers to that or fewer.")
    if shape.layer_groups:  # the student has the same parameters, and runs them fewer times
        turns = max(layers // shape.group_depth, shape.layer_groups)
        return _reshaped(teacher, dataclasses.replace(shape, layers=turns * shape.group_depth), teacher.params)

    chosen = np.linspace(0, shape.layers - 1, layers).round().astype(int).tolist()
    windows = tuple(shape.layer_windows[layer] for layer in chosen) if shape.windows else ()
    student = dataclasses.replace(shape, layers=layers, windows=windows)
    if name := family_of(shape).student:
        student = moved_to(student, name)
    return _reshaped(teacher, student, with_blocks(teacher.params, chosen))


def _reshaped(weights: Weights, shape: Architecture, params: Params) -> Weights:
    network = weights.network.clone(architecture=shape)
    return weights._replace(network=network, params=adapted(params, shape), published={})
