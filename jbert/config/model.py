"""The `model` and `grow` sections: what a model is, and how it is run."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from jbert.config.values import (
    Activation,
    Amount,
    AttentionKind,
    Biased,
    Count,
    Kernel,
    LayerType,
    Length,
    Precision,
    Range,
    Remat,
    Share,
    Weight,
    WindowWidth,
    nearest_divisor,
)
from jbert.errors import UserError

DROPOUT_KEYS = ("dropout", "attention_dropout")  # of an architecture, the keys that belong to a recipe


@dataclass(frozen=True)
class Architecture:
    """What a model is: all that an export records."""

    family: str | None = None
    layers: Count = 12
    hidden: Count = 768
    heads: Count = 12
    feed_forward: Count | None = None
    max_positions: Length = 512
    sentence_types: Annotated[int, Range(0)] = 2
    embedding_size: Count | None = None
    layer_groups: Count | None = None
    group_depth: Count = 1
    norm_first: bool = False
    gated: bool = False
    biases: tuple[Biased, ...] = get_args(Biased)
    rotary_base: Weight | None = None
    window_rotary_base: Weight | None = None
    windows: tuple[WindowWidth, ...] = ()
    global_tokens: bool = False
    activation: Activation = "gelu"
    mlm_activation: Activation | None = None
    pooler_activation: Literal["tanh", Activation] = "tanh"
    pooling: Literal["cls", "mean", "last"] = "cls"
    head_block: bool = False
    tie_embeddings: bool = True
    causal: bool = False
    embedding_norm: bool = True
    scale_embeddings: bool = False
    sinusoids: bool = False
    layer_type: LayerType = "standard"
    head_size: Count | None = None
    relative_buckets: Annotated[int, Range(4)] | None = None
    relative_distance: Count = 128
    # Of encoder-decoders alone.
    decoder_layers: Annotated[int, Range(0)] = 0
    decoder_start: Literal["pad", "frozen_pad", "eos"] = "pad"
    rms_norm: bool = False
    scale_scores: bool = True
    scale_output: bool = False
    # Of reversible layers alone.
    attention_kinds: tuple[AttentionKind, ...] = ("local", "lsh")
    local_chunk: Count = 64
    lsh_chunk: Count = 64
    buckets: tuple[Count, ...] = (64,)
    hashes: Count = 1
    feed_forward_chunk: Count | None = None
    axial_shape: tuple[Count, ...] = ()
    axial_sizes: tuple[Count, ...] = ()
    dropout: Share = 0.1
    attention_dropout: Share = 0.1
    norm_epsilon: Amount = 1e-12
    init_std: Amount = 0.02

    def __post_init__(self) -> None:
        if self.hidden % self.heads and not self.head_size:
            nearest = nearest_divisor(self.hidden, self.heads)
            raise UserError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}. Try model.heads={nearest}."
            )
        if self.rotary_base and self.hidden // self.heads % 2:
            raise UserError("Rotary positions turn pairs of values. Make model.hidden / model.heads an even number.")
        if any(window % 2 for window in self.windows):
            raise UserError("A window reaches equally far both ways. Make each of model.windows an even number.")
        if self.layers % self.group_depth or (self.layer_groups or 1) * self.group_depth > self.layers:
            raise UserError(
                f"{self.layers} layers cannot be shared out to {self.layer_groups or 1} group(s) of "
                f"{self.group_depth}. Lower model.layer_groups, or make model.layers a multiple of model.group_depth."
            )
        if not self.attention_kinds or not self.buckets or any(count % 2 for count in self.buckets):
            raise UserError("Give model.attention_kinds at least one kind, and model.buckets only even numbers.")
        if self.relative_buckets and self.relative_distance <= self.relative_buckets // 2:
            raise UserError("The nearest distances have a bucket each. Raise model.relative_distance past those.")
        has_axes = len(self.axial_shape) == len(self.axial_sizes) == 2 and sum(self.axial_sizes) == self.hidden
        if (self.axial_shape or self.axial_sizes) and not has_axes:
            raise UserError(
                "Axial positions need two numbers in model.axial_shape, and two in model.axial_sizes that add up to "
                f"model.hidden={self.hidden}. Set both, or neither."
            )
        if self.axial_shape and math.prod(self.axial_shape) < self.max_positions:
            raise UserError(
                f"model.axial_shape holds {math.prod(self.axial_shape):,} positions, and model.max_positions is "
                f"{self.max_positions:,}. Make them equal."
            )

    @property
    def decoder(self) -> "Architecture":
        """The second stack of an encoder-decoder."""
        return dataclasses.replace(self, layers=self.decoder_layers, causal=True)

    @property
    def stacks(self) -> list["Architecture"]:
        return [self, self.decoder] if self.decoder_layers else [self]

    @property
    def depth(self) -> str:
        """As in "6 + 6 layers"."""
        return " + ".join(str(stack.layers) for stack in self.stacks)

    @property
    def output_size(self) -> int:
        """Of the hidden states that the model gives. Reversible layers have two streams."""
        return 2 * self.hidden if self.layer_type == "reversible" else self.hidden

    @property
    def attention_size(self) -> int:
        """Of all heads together."""
        return self.heads * self.head_size if self.head_size else self.hidden

    @property
    def has_position_table(self) -> bool:
        is_t5 = self.relative_buckets and self.decoder_layers  # MPNet has both the buckets and a table
        is_relative = self.rotary_base or is_t5 or self.layer_type == "relative"
        return not (is_relative or self.sinusoids or self.axial_shape)

    @property
    def layer_kinds(self) -> list[AttentionKind]:
        """For each reversible layer, how it attends."""
        return [self.attention_kinds[layer % len(self.attention_kinds)] for layer in range(self.layers)]

    @property
    def row_multiple(self) -> int | None:
        """Where attention works in chunks, a text's result depends on its row, which is so long a multiple."""
        if self.layer_type != "reversible":
            return None
        return math.lcm(*(self.lsh_chunk if kind == "lsh" else self.local_chunk for kind in self.layer_kinds))

    @property
    def inner_size(self) -> int:
        return self.feed_forward or 4 * self.hidden

    @property
    def blocks(self) -> list[int]:
        """For each layer, the number of the parameters that it runs with."""
        if not self.layer_groups:
            return list(range(self.layers))
        depth, turns = self.group_depth, self.layers // self.group_depth
        return [layer // depth * self.layer_groups // turns * depth + layer % depth for layer in range(self.layers)]

    @property
    def layer_windows(self) -> list[int]:
        """For each layer, the width of its window, or 0 if it sees the whole example."""
        return [self.windows[layer % len(self.windows)] if self.windows else 0 for layer in range(self.layers)]


@dataclass(frozen=True)
class Compute:
    """How a model is run. Only its rounding depends on this. The defaults work everywhere."""

    precision: Precision = "float32"
    attention: Kernel = "xla"
    scan: bool = False
    remat: Remat = "off"
    fused_norm: bool = False


@dataclass(frozen=True)
class ModelConfig(Architecture):
    """The `model` section: an architecture, and whatever of its `Compute` is not left to jbert."""

    precision: Precision | None = None
    scan: bool | None = None
    remat: Remat | None = None
    attention: Kernel | None = None
    fused_norm: bool | None = None

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{key.name: getattr(self, key.name) for key in dataclasses.fields(Architecture)})

    def with_shape_of(self, other: Architecture) -> "ModelConfig":
        """Another model's architecture, but with this section's dropout."""
        shape = {key.name: getattr(other, key.name) for key in dataclasses.fields(Architecture)}
        return dataclasses.replace(self, **{key: value for key, value in shape.items() if key not in DROPOUT_KEYS})

    def precision_on(self, platform: str) -> Precision:
        return self.precision or ("float32" if platform == "cpu" else "bfloat16")


@dataclass(frozen=True)
class GrowConfig:
    """Keys of `model` that replace those of `init`."""

    family: str | None = None
    max_positions: Length | None = None
    windows: tuple[WindowWidth, ...] = ()
    rotary_base: Weight | None = None
