"""The stack of blocks, unrolled or scanned, with or without remat."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.nn import kernels
from jbert.nn.attention import Source
from jbert.nn.block import DROPOUT_SITES, Block, BlockOutput
from jbert.nn.cache import Cache
from jbert.nn.dropout import draw_ahead, split_key
from jbert.nn.layers import ModelPart
from jbert.nn.masks import Mask
from jbert.types import Array, DropoutKey, Params

REMAT_POLICIES = {
    "attention": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, kernels.save_residuals
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}

LayerInputs = tuple[Params, DropoutKey | None, Cache | None]  # a layer's parameters, dropout key and cache


class _Kind(NamedTuple):
    """Layers of one kind differ only in their parameters, and so share their code."""

    window: int
    is_input_normed: bool


class Stack(ModelPart):
    """Blocks "0", "1", …, each with parameters of its own whether the layers run scanned or unrolled.

    One layout keeps checkpoints portable, and gives LAMB a trust ratio for each layer's tensors.
    """

    def __call__(
        self,
        hidden: jax.Array,
        mask: Mask,
        positions: Array,
        key: DropoutKey | None,
        depth: int,
        with_weights: bool,
        wanted: Array | None,
        caches: Sequence[Cache | None] | None = None,
        source: Source | None = None,
    ) -> tuple[jax.Array, list[BlockOutput]]:
        """The last layer's output, and every layer's. XLA drops the second if nothing uses it."""
        architecture, compute = self.architecture, self.compute
        if self.is_initializing():
            self._create_params(hidden, mask, positions, source)
            return hidden, [BlockOutput(hidden, None)] * depth
        params: list[Params] = [self.get_variable("params", str(block)) for block in architecture.blocks[:depth]]
        keys = split_key(draw_ahead(key, (depth, DROPOUT_SITES), hidden.shape[0]), depth)
        inputs: list[LayerInputs] = list(zip(params, keys, caches or [None] * depth, strict=True))
        windows = architecture.layer_windows[:depth]
        kinds = [_Kind(window, self._starts_normed and number == 0) for number, window in enumerate(windows)]

        @functools.cache
        def function_of(kind: _Kind, in_scan: bool) -> Callable[..., Any]:
            block = Block(architecture, compute, kind.is_input_normed, with_weights, parent=None)

            def run_layer(
                hidden: jax.Array, params: Params, key: DropoutKey | None, cache: Cache | None, wanted: Array | None
            ) -> Any:
                own_mask = mask.with_window(kind.window)
                return block.apply({"params": params}, hidden, own_mask, positions, key, wanted, cache, source)

            if compute.remat in REMAT_POLICIES:
                return jax.checkpoint(run_layer, policy=REMAT_POLICIES[compute.remat], prevent_cse=not in_scan)
            return jax.jit(run_layer)  # traced once for all layers of its kind

        def run(
            first: int, in_scan: bool, hidden: jax.Array, inputs: Sequence[LayerInputs]
        ) -> tuple[jax.Array, list[BlockOutput]]:
            outputs = []
            for number, own in enumerate(inputs, first):
                function = function_of(kinds[number], in_scan)
                outputs.append(function(hidden, *own, wanted if number == depth - 1 else None))
                hidden = outputs[-1].hidden
            return hidden, outputs

        start = 1 if self._starts_normed else 0  # the first layer is then of a kind by itself
        if not compute.scan or start == depth:
            return run(0, False, hidden, inputs)
        # A scan's body is one turn of the pattern in which the kinds of layer repeat.
        period = next(n for n in range(1, depth + 1) if kinds[start + n :] == kinds[start : depth - n])
        turns = [inputs[first : first + period] for first in range(start, depth - period + 1, period)]
        stop = start + period * len(turns)
        hidden, before = run(0, False, hidden, inputs[:start])
        hidden, stacked = jax.lax.scan(functools.partial(run, start, True), hidden, stack_trees(turns))
        hidden, after = run(stop, False, hidden, inputs[stop:])
        return hidden, [*before, *(output for turn in _unstack(stacked) for output in turn), *after]

    @property
    def _starts_normed(self) -> bool:
        return self.architecture.norm_first and self.architecture.embedding_norm

    def _create_params(self, hidden: jax.Array, mask: Mask, positions: Array, source: Source | None) -> None:
        block, count = Block(self.architecture, self.compute, parent=None), max(self.architecture.blocks) + 1
        blocks = new_layers(block, self.make_rng("params"), count, hidden, mask, positions, None, None, None, source)
        if self._starts_normed:
            del blocks[0]["attention_norm"]
        for index, params in enumerate(blocks):
            self.put_variable("params", str(index), params)


def new_layers(block: nn.Module, key: jax.Array, count: int, *inputs: Any) -> list[Params]:
    """Drawing all layers at once keeps the initialiser's compile time flat in the depth."""
    return _unstack(jax.vmap(lambda key: block.init(key, *inputs)["params"])(jax.random.split(key, count)))


def stack_trees(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _unstack(tree: Any) -> list[Any]:
    return [jax.tree.map(operator.itemgetter(index), tree) for index in range(len(jax.tree.leaves(tree)[0]))]
