"""A published model's settings for generating, from its generation_config.json or else its config.json."""

from collections.abc import Mapping
from typing import Any

from jbert.storage import hub
from jbert.tokenizer.loading import json_object

FILE = "generation_config.json"
FOLLOWED = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "length_penalty", "early_stopping", "renormalize_logits"),
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    *("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "bad_words_ids"),
)
# The settings that change the text and that jbert does not follow, each with the value at which it does nothing.
NOT_FOLLOWED = {
    **dict.fromkeys(["typical_p", "num_beam_groups", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_p", "penalty_alpha", "epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "stop_strings"], None),
}


def read_generation(settings: Mapping[str, Any], find: hub.Finder) -> dict[str, Any]:
    settings = json_object(find, FILE) if find(FILE) else settings
    return {key: settings[key] for key in (*FOLLOWED, *NOT_FOLLOWED) if settings.get(key) is not None}
