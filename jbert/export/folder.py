"""A model as a folder for other software: written whole, tried, and only then put in place."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jbert.config import Architecture, Compute
from jbert.data.rows.match_rows import TERM
from jbert.errors import UserError, check_extra
from jbert.export import trials
from jbert.export.card import model_card
from jbert.families import family_of, keeps_pooling
from jbert.families.naming import Naming
from jbert.interop import stablehlo, tensor_files
from jbert.loading import huggingface
from jbert.loading.huggingface import SETTINGS_KEY
from jbert.loading.sentence_transformers import MODULES, length_limit, write_recipe
from jbert.loading.weights import Weights
from jbert.models.encoder_decoder import start_id
from jbert.storage.files import new_folder, read_json, require_vacant, write_bytes, write_json

log = logging.getLogger(__name__)

_KEPT_SETTINGS = ("window_step", "no_answer", "context")
_IDENTITY = "torch.nn.modules.linear.Identity"


def export(weights: Weights, output: Path, format: str) -> None:
    if format not in _FORMATS:
        raise UserError(f"There is no format {format}. Choose from: {', '.join(_FORMATS)}.")
    require_vacant(output, "--output")
    if weights.recipe and weights.recipe.unsupported:
        raise UserError(
            f"{weights.name} has {weights.recipe.unsupported}, which jbert lacks, so its export would give other "
            f"results in sentence-transformers. To export the encoder alone, delete {MODULES} from a copy of the "
            "model's folder, and pass that."
        )
    weights = weights._replace(network=weights.network.clone(compute=Compute()))
    (write, trial), inputs = _FORMATS[format], trials.inputs_for(weights)
    with new_folder(output) as folder:
        write(weights, folder)
        _write_settings(weights, folder)
        write_bytes(folder / "README.md", model_card(weights, format).encode())
        try:
            runtime, outputs = trial(folder, inputs)
        except ModuleNotFoundError as missing:
            log.info(f"The export's outputs were not compared with the model's, as {missing.name} is not installed.")
            return
        error, agrees = trials.compare(weights, inputs, outputs)
        if not agrees:
            raise UserError(
                f"In {runtime}, the export's outputs differ from the model's by {error:.2g}, so nothing was written. "
                "Check that the weights are finite; if they are, try another version of that runtime."
            )
        log.info(f"In {runtime}, the export's outputs are within {error:.1g} of the model's.")


def _settings(weights: Weights) -> dict[str, Any]:
    """Return the content of config.json."""
    network, config, tokenizer = weights.network, weights.network.architecture, weights.tokenizer
    # Transformers finds a decoder's last token by the padding after it, so even a decoder needs a padding token.
    settings = family_of(config).write_config(config, network.head_names, tokenizer.special.padding)
    settings["vocab_size"] = network.vocab_size
    if config.decoder_layers:
        settings |= {"bos_token_id": tokenizer.special.cls, "eos_token_id": tokenizer.end_id}
        settings |= {"forced_eos_token_id": None, "decoder_start_token_id": start_id(config, tokenizer)}
        settings[SETTINGS_KEY] = {"seq_len": weights.seq_len, "inputs": dict(weights.inputs)}
    elif config.causal:
        settings |= {"bos_token_id": tokenizer.special.start, "eos_token_id": tokenizer.special.end}
    else:
        settings |= dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_id)
        settings |= dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_id)
    if weights.codes:
        settings[SETTINGS_KEY] = {"codes": list(weights.codes)}
    if task := weights.task():
        settings |= task.write_settings()
        kept = {key: getattr(weights.finetune, key) for key in _KEPT_SETTINGS}
        settings[SETTINGS_KEY] = {"seq_len": weights.seq_len, **kept, "inputs": dict(weights.inputs)}
    if published := weights.published.get("config.json"):
        if not published.get("problem_type"):  # by which a pipeline chooses its activation
            settings.pop("problem_type", None)
    elif weights.finetune.output == "number":  # CrossEncoder would apply a sigmoid; it has two spellings of this
        settings["sentence_transformers"] = {"activation_fn": _IDENTITY}
        settings["sbert_ce_default_activation_function"] = _IDENTITY
    if lack := family_of(config).lacking_in_4(config):
        # Transformers 4 stops at a key here that is no layer's number, and prints it. Transformers 5 ignores it.
        settings["pruned_heads"] = {f"This model needs transformers>=5, as version 4 would get {lack} wrong.": []}
    return settings


def _write_hugging_face(weights: Weights, folder: Path) -> None:
    config, layers = weights.network.architecture, weights.network.feature_layers
    if {layer % (config.layers + 1) for layer in layers} - {config.layers}:
        raise UserError(
            f"{weights.name} reads a mix of layers, which no Transformers model does. "
            f"Train it with finetune.feature_layers=-1 instead. {_other_formats(config)}"
        )
    family, heads = family_of(config), weights.network.head_names
    if unknown := [head for head in heads if not family.has_head(head)]:
        for_custom_task = "Pass --format=stablehlo, or load it without `task` for its encoder."
        fix = for_custom_task if weights.task_type else _other_formats(config)
        raise UserError(f"Transformers has no {family.model_type} model with a `{unknown[0]}` head. {fix}")
    if not keeps_pooling(config):
        lack = f"In Transformers, a {family.model_type} cannot have model.pooling={config.pooling}"
        if any(head.pooled for head in weights.network.heads):
            raise UserError(f"{lack}. {_other_formats(config)}")
        log.warning(f"{lack}, so the export does not record that.")
    if trait := family.lacking_in_4(config):
        log.warning(f"This export needs Transformers 5. Version 4 would get {trait} wrong, so loading it there fails.")
    params = {name: part for name, part in weights.params.items() if name != "mix"}
    naming = Naming(family, config, heads, weights.tokenizer.special.padding or 0)
    tensor_files.write_weights(folder, naming.to_tensors(params))
    if "lm" in heads or config.decoder_layers:
        ids = {key: value for key, value in _settings(weights).items() if key.endswith("_token_id")}
        write_json(folder / huggingface.FILE, ids | dict(weights.generation))


def _other_formats(config: Architecture) -> str:
    if config.layer_type == "reversible":
        return "No other format holds a Reformer, so use its work directory."
    if config.layer_type == "relative" or config.relative_buckets:
        return "Pass --format=stablehlo."
    return "Pass --format=onnx or --format=stablehlo."


def _write_settings(weights: Weights, folder: Path) -> None:
    config, limit = weights.network.architecture, _length_limit(weights)
    write_json(folder / "config.json", _settings(weights))
    weights.tokenizer.save(folder, limit, with_types=config.sentence_types > 1)
    if weights.recipe:
        write_recipe(folder, weights.recipe, weights.companions.get(TERM, {}), config.output_size)
    for name, published in weights.published.items():
        path = folder / name
        write_json(path, published | read_json(path) if path.exists() else published)


def _length_limit(weights: Weights) -> int:
    """Return the length at which the exported tokenizer cuts a text, which is the one at which the model does."""
    if weights.recipe:
        return weights.recipe.max_length
    if weights.finetune.task and any(head.pooled for head in weights.network.heads):  # others read in windows
        return weights.seq_len
    return length_limit(weights.published, weights.network.architecture.max_positions)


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
    check_extra("onnx", "onnx", "--format=onnx")
    from jbert.interop import onnx_graph

    onnx_graph.write(folder, weights.network, weights.params)


def _write_stablehlo(weights: Weights, folder: Path) -> None:
    _require_one_pass(weights, "StableHLO")
    stablehlo.write(folder, weights.network, weights.params)


_FORMATS: dict[str, tuple[Callable[[Weights, Path], None], trials.Trial]] = {
    "hf": (_write_hugging_face, trials.in_transformers),
    "onnx": (_write_onnx, trials.in_onnx_runtime),
    "stablehlo": (_write_stablehlo, trials.in_jax),
}
