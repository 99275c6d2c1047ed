"""What a user asks of generation, checked and completed by the model's own settings."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jbert.errors import UserError
from jbert.loading.generation import NOT_FOLLOWED
from jbert.loading.weights import Weights
from jbert.models.generation import Decoding

log = logging.getLogger(__name__)

_TRANSFORMERS_TOP_K = 50  # where a model's settings ask for sampling, and name none
_SAMPLING = ("temperature", "top_k", "top_p")
_TRANSFORMERS_NAMES = {
    **{key: key for key in ("repetition_penalty", "length_penalty", "early_stopping")},
    "beams": "num_beams",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "renormalize": "renormalize_logits",
}


class Request(NamedTuple):
    """The user's settings for generation. None leaves a setting to the model."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    beams: int | None = None
    length_penalty: float | None = None
    no_repeat_ngram: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    code: str | None = None
    to: str | None = None
    prefix: str | None = None


def decoding_for(request: Request, weights: Weights) -> Decoding:
    _check(request)
    published = weights.generation
    unheeded = [key for key, neutral in NOT_FOLLOWED.items() if published.get(key, neutral) != neutral]
    if any(len(ids) > 1 for ids in published.get("bad_words_ids", ())):
        unheeded.append("bad_words_ids of several tokens")
    if published.get("do_sample") and published.get("num_beams", 1) > 1:
        unheeded.append("num_beams beside do_sample")
    if unheeded:
        log.warning(f"The settings of {weights.name} have {', '.join(unheeded)}, which jbert does not follow.")

    requested = {key: value for key, value in request._asdict().items() if value is not None}
    requested = {key: requested[key] for key in requested.keys() & Decoding.__annotations__}
    values = {key: published[name] for key, name in _TRANSFORMERS_NAMES.items() if name in published}
    if published.get("do_sample") and requested.get("beams", 1) == 1:
        values |= {"temperature": 1.0, "top_k": _TRANSFORMERS_TOP_K}
        values |= {key: published[key] for key in _SAMPLING if key in published}
    elif requested.keys() & {"top_k", "top_p"}:
        values["temperature"] = 1.0
    if (values | requested).get("temperature"):
        if requested.get("beams", 1) > 1:
            raise UserError("Beam search does not sample. Leave out the beams, or the temperature, top_k and top_p.")
        values["beams"] = 1
    decoding = Decoding(weights.tokenizer.size, **_ids(published, weights), **values | requested)

    if decoding.beams > 1 and weights.network.architecture.row_multiple:
        raise UserError("A Reformer's beams cannot share its chunks. Generate with one beam, or by sampling.")
    idle = [key for key in ("top_k", "top_p", "seed") if getattr(request, key) is not None]
    if idle and not decoding.temperature:
        log.warning(f"The likeliest token is taken, so {' and '.join(idle)} can have no effect. Set a temperature.")
    if request.length_penalty is not None and decoding.beams == 1:
        log.warning("With one beam, length_penalty can have no effect. Set more beams.")
    return decoding


def _ids(published: Mapping[str, Any], weights: Weights) -> dict[str, Any]:
    def listed(ids: Any) -> tuple[int, ...]:
        return () if ids is None else tuple(np.ravel(ids).tolist())

    ends = listed(published.get("eos_token_id", weights.tokenizer.special.end))
    words = [ids[0] for ids in published.get("bad_words_ids", ()) if len(ids) == 1 and ids[0] not in ends]
    return {
        "end_ids": ends,
        "banned_ids": (*words, *published.get("suppress_tokens", ())),
        "forced_first": listed(published.get("forced_bos_token_id")),
        "forced_last": listed(published.get("forced_eos_token_id")),
    }


def _check(request: Request) -> None:
    def is_whole(least: int, below: float = math.inf) -> Callable[[Any], bool]:
        return lambda value: isinstance(value, int | np.integer) and least <= int(value) < below

    rules: dict[str, tuple[Callable[[Any], bool], str]] = {
        "max_tokens": (is_whole(1), "a whole number above 0"),
        "min_tokens": (
            lambda value: is_whole(0)(value) and value <= (request.max_tokens or value),
            "a whole number, up to max_tokens",
        ),
        "beams": (is_whole(1), "a whole number above 0"),
        "length_penalty": (lambda value: True, "a number; the higher, the longer the texts"),
        "no_repeat_ngram": (is_whole(0), "a whole number, or 0 for no ban"),
        "temperature": (lambda value: value >= 0, "0 for the likeliest token, or a number above it"),
        "top_k": (is_whole(0), "a whole number, or 0 for all tokens"),
        "top_p": (lambda value: 0 < value <= 1, "a share above 0, up to 1"),
        "repetition_penalty": (lambda value: value > 0, "a number above 0, such as 1.2; 1 is none"),
        "seed": (is_whole(0, 2**32), "a whole number from 0 to 2**32 - 1"),
    }
    for key, (is_valid, expected) in rules.items():
        value = getattr(request, key)
        is_number = isinstance(value, int | float | np.number) and math.isfinite(value)
        if value is not None and not (is_number and is_valid(value)):
            raise UserError(f"{key} cannot be {value!r}. Pass {expected}.")
