"""Generate from texts, with the settings that the user asks for and otherwise the model's own."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbert.data.parallel.store import with_prefix
from jbert.data.rows.causal import opening
from jbert.data.rows.sequences import cut_warning
from jbert.errors import UserError
from jbert.inference.placed import PlacedModel
from jbert.loading.huggingface import FOLLOWED, NOT_FOLLOWED
from jbert.loading.weights import Weights
from jbert.models.encoder_decoder import start_id
from jbert.models.generation import Decoding
from jbert.models.generation_batches import Prompt
from jbert.progress import Progress
from jbert.tokenizer.markers import language_token

log = logging.getLogger(__name__)

_TRANSFORMERS_TOP_K = 50  # where a model's settings ask for sampling, and name none
_SAMPLING = ("temperature", "top_k", "top_p")
_TRANSFORMERS_NAMES = {
    **{key: key for key in ("repetition_penalty", "length_penalty", "early_stopping")},
    "beams": "num_beams",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "renormalize": "renormalize_logits",
}

_CONTINUATION_TOKENS, _TARGET_TOKENS = 64, 256  # the limits, where neither the user nor the model says

PlacedTexts = Sequence[tuple[str, str]]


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
    others = {key: value or None for key, value in published.items() if key not in FOLLOWED}
    unheeded = [key for key, value in others.items() if value != (NOT_FOLLOWED.get(key) or None)]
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


class Generator:
    """Generates a new text for each input, which depends on that input and the request alone."""

    def __init__(self, model: PlacedModel, request: Request) -> None:
        self._model, self._request, self._has_source = model, request, bool(model.network.architecture.decoder_layers)
        if not self._has_source and "lm" not in model.network.head_names:
            raise UserError(
                f"{model.name} has no head that predicts the next token, so it cannot generate. Pass a decoder that is "
                "not fine-tuned, such as openai-community/gpt2, or an encoder-decoder, such as google-t5/t5-small."
            )
        for key in ("code",) if self._has_source else ("to", "prefix"):
            if getattr(request, key) is not None:
                raise UserError(
                    f"{model.name} is {'an encoder-' if self._has_source else 'a '}decoder. Leave out `{key}`."
                )
        self._decoding = decoding_for(request, model.weights)
        self._lead = self._prefix() if self._has_source else self._code()

    def __call__(self, texts: PlacedTexts) -> list[str]:
        model, tokenizer = self._model, self._model.tokenizer
        if not self._has_source:
            prompts = self._prompts(texts)
            return list(map(tokenizer.continuation, (prompt.ids for prompt in prompts), self._run(prompts)))
        numbers = [number for number, (_, text) in enumerate(texts) if text.strip()]  # empty sources give empty texts
        prompts = self._sources([texts[number] for number in numbers])
        added = dict(zip(numbers, self._run(prompts), strict=True))
        is_cut = [len(added[number]) >= prompt.budget for number, prompt in zip(numbers, prompts, strict=True)]
        if any(is_cut) and not self._request.max_tokens:
            log.warning(
                f"{sum(is_cut):,} text(s) of {model.name} had not ended after {prompts[0].budget:,} tokens, the first "
                f"for {texts[numbers[is_cut.index(True)]][0]}. max_tokens allows more."
            )
        return [tokenizer.text_of(added.get(number, ())) for number in range(len(texts))]

    def _run(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if not prompts:
            return []
        model, detail = self._model, f"{len(prompts):,} texts"
        with Progress("Generating", len(prompts)) as progress:
            seed = self._request.seed or 0
            return model.generator(model.params, prompts, self._decoding, seed, lambda n: progress.advance(n, detail))

    def _code(self) -> str | None:
        name, codes, code = self._model.name, self._model.weights.codes, self._request.code
        code = codes[0] if len(codes) == 1 and code is None else code
        if codes and code not in codes:
            raise UserError(f"{name} needs one of its control codes. Choose the code from: {', '.join(codes)}.")
        if code and not codes:
            log.warning(f"{name} lists no control codes, so `{code}` is put before each prompt unchecked.")
        return code

    def _prefix(self) -> str:
        inputs, name, language = self._model.weights.inputs, self._model.name, self._request.to
        languages = inputs.get("languages", {})
        language = next(iter(languages)) if len(languages) == 1 and language is None else language
        if language is not None and language not in languages:
            fix = f"Choose from: {', '.join(languages)}" if languages else "Leave out `to`"
            raise UserError(f"{name} does not list {language} among the languages that it writes. {fix}.")
        prefix = inputs.get("prefix") if self._request.prefix is None else self._request.prefix
        return f"{languages.get(language, '').strip()} {prefix or ''}"

    def _prompts(self, texts: PlacedTexts) -> list[Prompt]:
        tokenizer, limit = self._model.tokenizer, self._model.network.architecture.max_positions
        # As in Transformers, nothing is put before a prompt, unless it is empty or has a code.
        lead, prompts = opening(tokenizer, self._lead), tokenizer.first_ids_of([text for _, text in texts], limit)
        prompts = [[*lead, *ids] if self._lead or not ids else ids for ids in prompts]
        return [self._prompt(place, ids) for (place, _), ids in zip(texts, prompts, strict=True)]

    def _sources(self, texts: PlacedTexts) -> list[Prompt]:
        model, tokenizer, frame = self._model, self._model.tokenizer, self._model.tokenizer.frame
        sources, room = [with_prefix(self._lead or "", text) for _, text in texts], frame.room(model.weights.seq_len)
        languages = model.weights.inputs.get("languages", {})
        if tokens := tuple(token for language, token in languages.items() if token == language_token(language)):
            for (place, _), source in zip(texts, sources, strict=True):
                if not source.startswith(tokens):
                    raise UserError(f"{place} needs a language to go into. Choose `to` from: {', '.join(languages)}.")
        source_ids = tokenizer.first_ids_of(sources, room)
        if cut := [place for (place, _), ids in zip(texts, source_ids, strict=True) if len(ids) > room]:
            log.warning(f"{cut_warning(len(cut), len(texts), model.weights.seq_len)} The first is {cut[0]}.")
        first = model.weights.generation.get("decoder_start_token_id", start_id(model.network.architecture, tokenizer))
        start = self._prompt("The start token", np.ravel(first)[:1].tolist())
        return [start._replace(source=[*frame.before, *ids[:room], *frame.after]) for ids in source_ids]

    def _prompt(self, place: str, ids: list[int]) -> Prompt:
        request, published = self._request, self._model.weights.generation
        limit = self._model.network.architecture.max_positions
        room = limit - len(ids) + self._has_source  # the last token of a target is never read
        if not ids:
            raise UserError(f"{place} is empty, and {self._model.name} has no token to start from. Give it a word.")
        if room < 1:
            raise UserError(
                f"{place} fills the model's {limit:,} positions, and leaves no room to add any. Shorten it."
            )
        if (asked := request.max_tokens or request.min_tokens or 0) > room:
            raise UserError(
                f"{place} takes {len(ids):,} of the model's {limit:,} positions, and leaves no room for {asked:,} "
                f"more. {'Ask' if self._has_source else 'Shorten it, or ask'} for at most {room:,} tokens."
            )
        most = published.get("max_new_tokens") or max(published.get("max_length", 0) - len(ids), 0)
        most = most or (_TARGET_TOKENS if self._has_source else _CONTINUATION_TOKENS)
        least = published.get("min_new_tokens", max(published.get("min_length", 0) - len(ids), 0))
        budget = min(request.max_tokens or max(most, asked), room)
        return Prompt(ids, budget, least if request.min_tokens is None else request.min_tokens)
