"""A model as a folder for other software: written whole, tried, and only then put in place."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jbert.config import Architecture, Compute
from jbert.data.rows.match_rows import TERM
from jbert.data.rows.sequences import Shape, join, to_batch
from jbert.errors import UserError
from jbert.export import trials
from jbert.export.card import model_card
from jbert.families import family_of, keeps_pooling, naming
from jbert.interop import stablehlo
from jbert.loading import generation
from jbert.loading.huggingface import SETTINGS_KEY
from jbert.loading.sentence_transformers import write_recipe
from jbert.loading.weights import Weights
from jbert.models.encoder_decoder import start_id
from jbert.storage.files import new_folder, require_vacant, write_bytes, write_json

log = logging.getLogger(__name__)

_KEPT_SETTINGS = ("window_step", "no_answer", "context")
_TRIAL_LENGTH = 16  # past the widest window
_TOLERANCE = 1e-4  # of the largest output, or absolutely if that is under 1


def export(weights: Weights, output: Path, format: str) -> None:
    if format not in _FORMATS:
        raise UserError(f"There is no format {format}. Choose from: {', '.join(_FORMATS)}.")
    require_vacant(output, "--output")
    weights = weights._replace(network=weights.network.clone(compute=Compute()))
    (write, trial), inputs = _FORMATS[format], _trial_inputs(weights)
    with new_folder(output) as folder:
        write(weights, folder)
        write_bytes(folder / "README.md", model_card(weights, format).encode())
        try:
            runtime, found = trial(folder, inputs)
        except ModuleNotFoundError as missing:
            log.info(f"The export's outputs were not compared with the model's, as {missing.name} is not installed.")
            return
        expected = jax.jit(weights.network.apply)({"params": weights.params}, **inputs)
        error = max(_difference(found[name], expected[name], inputs["attention_mask"]) for name in found)
        if not error <= _TOLERANCE:
            raise UserError(
                f"In {runtime}, the export's outputs differ from the model's by {error:.2g}, so nothing was written. "
                "Check that the weights are finite; if they are, try another version of that runtime."
            )
        log.info(f"In {runtime}, the export's outputs are within {error:.1g} of the model's.")


def _trial_inputs(weights: Weights) -> trials.Arrays:
    """Two pairs, one of them padded. The other is longer than the widest window, so that a missing one would show."""
    tokenizer, network, architecture = weights.tokenizer, weights.network, weights.network.architecture
    length = min(max(architecture.layer_windows) + _TRIAL_LENGTH, architecture.max_positions)
    count = tokenizer.frame.room(length, is_pair=True)
    words = np.random.default_rng(0).choice(np.flatnonzero(tokenizer.is_ordinary), count).tolist()
    pairs = [[join(tokenizer, words[:3], words[3:])], [join(tokenizer, words[:2], words[-2:])]]
    tokens = to_batch(pairs, Shape(2, length, 1), "").tokens
    if architecture.layer_type == "reversible":  # past one chunk, Transformers hashes at random
        tokens = jax.tree.map(lambda rows: rows[:, : architecture.lsh_chunk], tokens)
    if architecture.layer_type == "relative":  # Transformers classifies from a row's last place, so the padding leads
        order = np.argsort(tokens.segment_ids, axis=1, kind="stable")
        tokens = jax.tree.map(lambda rows: np.take_along_axis(rows, order, axis=1), tokens)
    if architecture.decoder_layers:
        inputs = {"input_ids": tokens.ids, "attention_mask": tokens.segment_ids, "decoder_input_ids": tokens.ids[::-1]}
        return {name: np.array(rows, np.int32) for name, rows in inputs.items()}
    inputs = {
        "input_ids": np.where(tokens.segment_ids, tokens.ids, _pad_id(weights) or 0),
        "attention_mask": tokens.segment_ids,
        "token_type_ids": tokens.type_ids if architecture.sentence_types > 1 else np.zeros_like(tokens.ids),
    }
    if (is_global := network.global_tokens(tokens)) is not None:
        inputs["global_attention_mask"] = is_global
    return {name: np.asarray(rows, np.int32) for name, rows in inputs.items()}


def _pad_id(weights: Weights) -> int | None:
    """Transformers finds a decoder's last token by the padding after it, so a decoder without any is lent a token."""
    special = weights.tokenizer.special
    return next((own for own in (special.pad, special.end, special.unk) if own is not None), None)


def _difference(found: np.ndarray, expected: Any, real: np.ndarray) -> float:
    """The largest error of any row, relative to the largest output, less the worst twentieth of a long row's tokens.

    ModernBERT magnifies float32's rounding fifty times at a rare token, but a wrong window moves nearly all of them.
    """
    expected = np.asarray(expected)
    errors = np.abs(found.reshape(expected.shape) - expected)
    if expected.ndim == 3:
        rows = [row[is_real].max(axis=-1) for row, is_real in zip(errors, real > 0, strict=True)]
        errors = np.array([np.quantile(row, 0.95, method="higher") for row in rows])
        expected = expected[real > 0]
    return float(np.nan_to_num(errors.max() / max(np.abs(expected).max(), 1), nan=np.inf))


def _settings(weights: Weights) -> dict[str, Any]:
    network, finetune = weights.network, weights.finetune
    tokenizer = weights.tokenizer
    settings = family_of(network.architecture).write_config(network.architecture, network.head_names, _pad_id(weights))
    settings["vocab_size"] = network.vocab_size
    if network.architecture.decoder_layers:
        settings |= {
            "bos_token_id": tokenizer.special.cls,
            "eos_token_id": tokenizer.end_id,
            "forced_eos_token_id": None,
        }
        settings["decoder_start_token_id"] = start_id(network.architecture, tokenizer)
        settings[SETTINGS_KEY] = {"seq_len": weights.seq_len, "inputs": dict(weights.inputs)}
    elif network.architecture.causal:
        settings |= {"bos_token_id": tokenizer.special.start, "eos_token_id": tokenizer.special.end}
    else:
        settings |= dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_id)
        settings |= dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_id)
    if weights.codes:
        settings[SETTINGS_KEY] = {"codes": list(weights.codes)}
    if task := weights.task():
        settings |= task.write_settings()
        settings[SETTINGS_KEY] = {"seq_len": weights.seq_len, **{key: getattr(finetune, key) for key in _KEPT_SETTINGS}}
        settings[SETTINGS_KEY]["inputs"] = dict(weights.inputs)
    return settings


def _write_hugging_face(weights: Weights, folder: Path) -> None:
    config, layers = weights.network.architecture, weights.network.feature_layers
    if {layer % (config.layers + 1) for layer in layers} - {config.layers}:
        raise UserError(
            f"{weights.name} reads a mix of layers, which no Transformers model does. "
            f"Train it with finetune.feature_layers=-1 instead. {_other_formats(config)}"
        )
    if unknown := [head for head in weights.network.head_names if not family_of(config).has_head(head)]:
        kind = family_of(config).model_type
        fix = "Pass --format=stablehlo, or load it without `task` for its encoder." if weights.task_type else ""
        raise UserError(f"Transformers has no {kind} model with a `{unknown[0]}` head. {fix or _other_formats(config)}")
    if not keeps_pooling(config):
        lack = f"In Transformers, a {family_of(config).model_type} cannot have model.pooling={config.pooling}"
        if any(head.pooled for head in weights.network.heads):
            raise UserError(f"{lack}. {_other_formats(config)}")
        log.warning(f"{lack}, so the export does not record that.")
    params = {name: part for name, part in weights.params.items() if name != "mix"}
    names = naming.Naming(family_of(config), config, weights.network.head_names, _pad_id(weights) or 0)
    naming.write_weights(folder, names.to_tensors(params))
    _write_settings(weights, folder)
    if "lm" in weights.network.head_names or config.decoder_layers:
        ids = {key: value for key, value in _settings(weights).items() if key.endswith("_token_id")}
        write_json(folder / generation.FILE, ids | dict(weights.generation))


def _other_formats(config: Architecture) -> str:
    if config.layer_type == "reversible":
        return "No other format holds a Reformer, so use its work directory."
    if config.layer_type == "relative" or config.relative_buckets:
        return "Pass --format=stablehlo."
    return "Pass --format=onnx or --format=stablehlo."


def _write_settings(weights: Weights, folder: Path) -> None:
    config = weights.network.architecture
    write_json(folder / "config.json", _settings(weights))
    weights.tokenizer.save(folder, config.max_positions, with_types=config.sentence_types > 1)
    if weights.recipe and weights.recipe.unsupported:
        log.warning(f"The export has no recipe for sentence vectors, as jbert lacks {weights.recipe.unsupported}.")
    elif weights.recipe:
        write_recipe(folder, weights.recipe, weights.companions.get(TERM, {}), config.output_size)


def _require_one_pass(weights: Weights, format: str) -> None:
    if weights.network.architecture.decoder_layers:
        raise UserError(
            f"An encoder-decoder needs a search round it, which the {format} export lacks. Pass --format=hf."
        )
    if weights.network.architecture.layer_type == "reversible":
        raise UserError(
            f"A Reformer's chunks depend on the length, which the {format} export leaves open. Pass --format=hf."
        )


def _write_onnx(weights: Weights, folder: Path) -> None:
    _require_one_pass(weights, "ONNX")
    if weights.network.architecture.layer_type == "relative":
        raise UserError("jbert cannot write XLNet's layers as ONNX. Pass --format=hf or --format=stablehlo.")
    if weights.network.architecture.relative_buckets:
        raise UserError("jbert cannot write MPNet's position bias as ONNX. Pass --format=hf or --format=stablehlo.")
    try:
        from jbert.interop import onnx_graph
    except ModuleNotFoundError:
        raise UserError("--format=onnx needs the `onnx` extra. Run `uv sync --extra onnx` in the checkout.") from None
    onnx_graph.write(folder, weights.network, weights.params)
    _write_settings(weights, folder)


def _write_stablehlo(weights: Weights, folder: Path) -> None:
    _require_one_pass(weights, "StableHLO")
    stablehlo.write(folder, weights.network, weights.params)
    _write_settings(weights, folder)


_FORMATS: dict[str, tuple[Callable[[Weights, Path], None], trials.Trial]] = {
    "hf": (_write_hugging_face, trials.in_transformers),
    "onnx": (_write_onnx, trials.in_onnx_runtime),
    "stablehlo": (_write_stablehlo, trials.in_jax),
}
