"""A model as the metrics of generated text use it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jbert.data.rows.sequences import join, windows
from jbert.inference.embed import Vectors
from jbert.inference.placed import PlacedModel
from jbert.models.batching import BatchRunner
from jbert.types import Batch, Params


class EncoderScoringModel:
    """The `ScoringModel` of a loaded encoder."""

    def __init__(self, model: PlacedModel) -> None:
        self.name, self.tokenizer, self._model, self._network = model.name, model.tokenizer, model, model.network
        architecture = model.network.architecture
        self.layers, self.hidden = architecture.layers, architecture.hidden
        self._side_by_side = Vectors(model, functools.partial(jnp.concatenate, axis=-1))
        self._masked = BatchRunner(self._log_probabilities, "mlm", model.mesh, architecture.max_positions)

    def vectors(self, texts: Sequence[Sequence[int]], layers: Sequence[int]) -> list[np.ndarray]:
        def directions(_: int, values: np.ndarray) -> np.ndarray:
            stack = values.reshape(len(values), len(layers), -1).swapaxes(0, 1)
            return stack / np.maximum(np.sqrt(np.vecdot(stack, stack)), 1e-12)[..., None]

        return self._side_by_side(texts, tuple((layer, 1.0) for layer in layers), directions)

    def log_likelihoods(self, texts: Sequence[Sequence[int]]) -> np.ndarray:
        """In a text past the length limit, each token is predicted in the window that gives it the most context."""
        self._model.require_head("mlm", "give a perplexity")
        sequences, owners, room = [], [], self._network.architecture.max_positions - 2
        for number, ids in enumerate(texts):
            for start, stop, own in windows(len(ids), room, room // 2):
                tokens = join(self.tokenizer, ids[start:stop])
                sequences += [tokens._replace(at=np.array([place - start + 1])) for place in own]
                owners += [number] * len(own)
        totals = np.zeros(len(texts))
        for number, (log_probability,) in self._masked(self._model.params, sequences):
            totals[owners[number]] += log_probability
        return totals

    def _log_probabilities(self, params: Params, batch: Batch) -> jax.Array:
        """Rows come unmasked, so that they hold the answers, and a text's copies share one array on the host."""
        places, is_target = batch.target_positions["mlm"], batch.weights["mlm"] > 0
        is_masked = ((places[..., None] == jnp.arange(batch.tokens.ids.shape[1])) & is_target[..., None]).any(1)
        masked = batch.with_ids(jnp.where(is_masked, self.tokenizer.mask_id, batch.tokens.ids))
        log_probabilities = jax.nn.log_softmax(self._network.logits(params, masked)["mlm"])
        return jnp.take_along_axis(log_probabilities, jnp.take_along_axis(batch.tokens.ids, places, 1)[..., None], 2)[
            ..., 0
        ]
