"""Sequence-to-sequence training for translation and summaries, from scratch or from a published model."""

from collections.abc import Mapping
from typing import Any

from jbert.config import Config, FinetuneConfig, Seq2SeqConfig
from jbert.config.values import parse_directions
from jbert.models import sizes
from jbert.models.encoder_decoder import HEAD, encoder_decoder
from jbert.tasks.base.losses import class_stats
from jbert.tasks.base.task import ENCODER_DECODER, FINETUNING_KEYS, T5, VOCAB_KEYS, Setup, Task
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.markers import language_token
from jbert.training.records import Line, Plot
from jbert.types import Batch, DropoutKey, Params, Stats

_DATA_KEYS = ("data.directions", "data.pair_field", "data.drop_duplicates")


class Seq2Seq(Task):
    """Each target token is predicted from the source and the target's earlier ones."""

    name = section = term = HEAD
    config_type = Seq2SeqConfig
    other_keys = (*_DATA_KEYS, "pretrain.task", *FINETUNING_KEYS, *VOCAB_KEYS)
    key_advice = {"data.label_field": "The target's column is data.pair_field."}
    model_kinds = (ENCODER_DECODER, T5)
    special_tokens = ("pad", "sep")
    pipeline = "text2text-generation"
    plot = Plot("loss", f"{term}_loss", f"eval/{term}_loss")

    def __init__(self, config: Seq2SeqConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.network = encoder_decoder(setup.architecture, setup.vocab_size, setup.compute)
        self.logits_per_token = setup.vocab_size * (setup.target_length or setup.seq_len) / setup.seq_len

    @classmethod
    def used_keys(cls, config: Config) -> set[str]:
        keys = super().used_keys(config).difference(("pretrain.task", *VOCAB_KEYS) if config.finetune.task else ())
        keys = keys | {"data.weights"} if config.data.directions else keys - {"seq2seq.reconstruction"}
        return keys if config.is_translation else keys - {"seq2seq.max_ratio"}

    @classmethod
    def wrong_model_message(cls, config: Config) -> str:
        if not config.source:
            return "Only an encoder-decoder trains on pairs of texts. Set model.decoder_layers."
        return f"{config.source} is not an encoder-decoder. Start from one, such as google-t5/t5-small."

    @classmethod
    def checked_tokenizer(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer, with a token for each target language if there are several."""
        languages = sorted({direction.target for direction in parse_directions(config.data.directions)})
        tokenizer = super().checked_tokenizer(config, tokenizer)
        return tokenizer.with_special(list(map(language_token, languages))) if len(languages) > 1 else tokenizer

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        smoothing = 0 if key is None else self.config.label_smoothing  # The held-out loss is not smoothed.
        return class_stats(self.network.logits(params, batch, key), batch, smoothing)

    def flops_per_token(self, seq_len: int) -> float:
        network, target_length = self.network, self.setup.target_length or seq_len
        return sizes.pair_flops_per_token(network.architecture, network.vocab_size, seq_len, target_length)

    def describe(self) -> str:
        smoothing = self.config.label_smoothing
        return "a text to a text" + (f", with label smoothing of {smoothing:g}" if smoothing else "")

    def format_metrics(self, line: Line) -> str:
        """Return the overall metrics as text, and for each direction only its BLEU."""
        return super().format_metrics({name: line[name] for name in line if name.count("/") < 2 or "bleu" in name})

    def loaded_settings(self, config: Config, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings with which the loaded model generates as it did when it was scored."""
        inputs = {**inputs, "prefix": self.config.prefix, "directions": list(config.data.directions)}
        inputs["translates"] = config.is_translation
        generation = {"num_beams": self.config.beams, "max_new_tokens": inputs.pop("max_tokens", config.train.seq_len)}
        generation |= {"length_penalty": self.config.length_penalty} if self.config.beams > 1 else {}
        return {"finetune": FinetuneConfig(), "inputs": inputs, "generation": generation}

    def usage(self, model: str, config: Config, inputs: Mapping[str, Any]) -> dict[str, str]:
        language = f" --to={next(iter(inputs['languages']))}" if len(inputs["languages"]) > 1 else ""
        return {"Use it": f"generate --model={model} --input=FILE --output=texts.txt{language}"}
