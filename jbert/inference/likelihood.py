"""How likely a model finds texts of any length, for perplexity, control codes and the metrics of generated text."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbert.data.labelled.labels import softmax
from jbert.data.rows.causal import opening
from jbert.data.rows.sequences import TokenSequence, join, windows
from jbert.errors import UserError
from jbert.inference.embed import Vectors
from jbert.inference.placed import PlacedModel
from jbert.models.xlnet import Permutation
from jbert.types import Batch, Params

Advance = Callable[[int], None] | None  # is called with the number of tokens that were just scored


class Likelihoods:
    """A decoder's log likelihoods of texts. A text starts from the beginning token, and its end is not scored."""

    def __init__(self, model: PlacedModel) -> None:
        model.require_head("lm", "give a perplexity")
        self._model, self._run = model, model.runner(self._log_probabilities, "lm")
        self.window = model.network.architecture.max_positions
        # With nothing to start from, as in GPT, a text's first token is given and not predicted.
        self.given_tokens = 0 if model.weights.codes or opening(model.tokenizer) else 1

    def __call__(
        self, texts: Sequence[Sequence[int]], stride: int | None = None, advance: Advance = None
    ) -> np.ndarray:
        """Return each text's log likelihood. With control codes, the likelihood is the mean over them."""
        by_code = np.array([self.under(code, texts, stride, advance) for code in self._model.weights.codes or [None]])
        return np.asarray(np.logaddexp.reduce(by_code, axis=0) - np.log(len(by_code)))

    def under(
        self, code: str | None, texts: Sequence[Sequence[int]], stride: int | None = None, advance: Advance = None
    ) -> np.ndarray:
        """Return the log likelihoods under one code.

        A long text is read in windows, each `stride` tokens on from the last, which score only their new tokens.
        """
        lead = opening(self._model.tokenizer, code)
        repeated = np.array(lead if code else [], np.int32)  # a code opens every window, as it does every row
        room = self.window - len(repeated)
        # Without a code, a window's first token is only context, so the window before must have scored it.
        stride = min(stride or room // 2, room if code else room - 1)
        sequences, owners = [], []
        for number, text in enumerate(texts):
            ids, start, scored = np.array(text if code else [*lead, *text], np.int32), 0, 0 if code else 1
            while scored < len(ids):
                window = np.append(repeated, ids[start : start + room])
                at = np.arange(len(repeated) + scored - start, len(window)) - 1
                sequences.append(TokenSequence(window, len(window), at))
                owners.append(number)
                start, scored = start + stride, start + room
        totals = np.zeros(len(texts))
        for number, values in self._run(self._model.params, sequences):
            totals[owners[number]] += values.sum(dtype=np.float64)
            if advance:
                advance(len(values))
        return totals

    def attribute(
        self, texts: Sequence[str], codes: Sequence[str] = (), top: int | None = None
    ) -> list[dict[str, Any]]:
        """Return each text's likeliest code, taking all codes as equally likely beforehand."""
        known, name = self._model.weights.codes, self._model.name
        if known and (unknown := [code for code in codes if code not in known]):
            raise UserError(f"{name} has no control code `{unknown[0]}`. Choose from: {', '.join(known)}.")
        if not (codes := list(dict.fromkeys(codes or known))):
            raise UserError(
                f"{name} is not fine-tuned and lists no control codes, so it has nothing to choose among. "
                "Name its codes if it has some, or continue the texts with `generate`."
            )
        ids = self._model.tokenizer.ids_of(texts)
        records = []
        for shares in softmax(np.transpose([self.under(code, ids) for code in codes])):
            order = np.argsort(-shares, kind="stable")
            listed = {codes[index]: float(shares[index]) for index in (order[:top] if top else range(len(codes)))}
            records.append({"code": codes[order[0]], "probability": float(shares[order[0]]), "probabilities": listed})
        return records

    def _log_probabilities(self, params: Params, batch: Batch) -> jax.Array:
        logits = self._model.network.logits(params, batch)["lm"]
        following = jnp.take_along_axis(batch.tokens.ids, batch.target_positions["lm"] + 1, axis=1, mode="clip")
        return jnp.take_along_axis(logits, following[..., None], axis=2)[..., 0] - jax.nn.logsumexp(logits, axis=-1)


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
