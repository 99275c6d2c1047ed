"""How likely a decoder finds texts of any length, and under which of its control codes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbert.data.labelled.labels import softmax
from jbert.data.rows.causal import opening
from jbert.data.rows.sequences import TokenSequence
from jbert.errors import UserError
from jbert.inference.placed import PlacedModel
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
