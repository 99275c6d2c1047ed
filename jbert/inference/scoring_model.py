"""A model as the metrics of generated text use it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jbert.data.rows.sequences import join, windows
from jbert.errors import UserError
from jbert.inference.embed import Vectors
from jbert.inference.likelihood import Likelihoods
from jbert.inference.placed import PlacedModel
from jbert.models.xlnet import Permutation
from jbert.types import Batch, Params


class LoadedScoringModel:
    """The `ScoringModel` of a loaded model."""

    def __init__(self, model: PlacedModel) -> None:
        self.name, self.tokenizer, self._model, self._network = model.name, model.tokenizer, model, model.network
        architecture = model.network.architecture
        self.layers, self.hidden = architecture.layers, architecture.hidden
        self._side_by_side = Vectors(model, functools.partial(jnp.concatenate, axis=-1))
        self.is_decoder, self._head = architecture.causal, "plm" if architecture.layer_type == "relative" else "mlm"
        self._masked = model.runner(self._log_probabilities, self._head)

    @functools.cached_property
    def _likelihoods(self) -> Likelihoods:
        return Likelihoods(self._model)

    @property
    def given_tokens(self) -> int:
        return self._likelihoods.given_tokens if self.is_decoder else 0

    def vectors(self, texts: Sequence[Sequence[int]], layers: Sequence[int]) -> list[np.ndarray]:
        if self.tokenizer.template != "cls_first":
            raise UserError(
                f"This metric needs a model that reads [CLS] first, and {self.name} does not. Pass an encoder."
            )

        def directions(_: int, values: np.ndarray) -> np.ndarray:
            stack = values.reshape(len(values), len(layers), -1).swapaxes(0, 1)
            return stack / np.maximum(np.sqrt(np.vecdot(stack, stack)), 1e-12)[..., None]

        return self._side_by_side(texts, tuple((layer, 1.0) for layer in layers), directions)

    def log_likelihoods(self, texts: Sequence[Sequence[int]]) -> np.ndarray:
        """Return each text's log likelihood, or an encoder's pseudo log likelihood.

        In a text past the length limit, each token is predicted in the window that gives it the most context.
        """
        if self.is_decoder:
            return self._likelihoods(texts)
        self._model.require_head(self._head, "give a perplexity")
        sequences, owners, frame = [], [], self.tokenizer.frame
        room = frame.room(self._network.architecture.max_positions)
        for number, ids in enumerate(texts):
            for start, stop, scored in windows(len(ids), room, room // 2):
                tokens = join(self.tokenizer, ids[start:stop])
                sequences += [tokens._replace(at=np.array([place - start + len(frame.before)])) for place in scored]
                owners += [number] * len(scored)
        totals = np.zeros(len(texts))
        for number, (log_probability,) in self._masked(self._model.params, sequences):
            totals[owners[number]] += log_probability
        return totals

    def _log_probabilities(self, params: Params, batch: Batch) -> jax.Array:
        """Mask and score the targets. Rows arrive unmasked, so a text's copies share one array on the host."""
        places, is_target = batch.target_positions[self._head], batch.weights[self._head] > 0
        is_masked = ((places[..., None] == jnp.arange(batch.tokens.ids.shape[1])) & is_target[..., None]).any(1)
        if self._head == "plm":  # the target comes last in the order
            permutation = Permutation(jnp.where(is_masked, 0, -1), places)
            logits = self._network.run(params, batch.tokens, {"plm": None}, permutation=permutation).logits
        else:
            masked = batch.with_ids(jnp.where(is_masked, self.tokenizer.mask_id, batch.tokens.ids))
            logits = self._network.logits(params, masked)
        answers = jnp.take_along_axis(batch.tokens.ids, places, axis=1)
        return jnp.take_along_axis(jax.nn.log_softmax(logits[self._head]), answers[..., None], axis=2)[..., 0]
