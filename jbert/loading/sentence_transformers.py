"""The files in which sentence-transformers keeps a model's recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jbert.config import Architecture
from jbert.config.recipe import DOCUMENT, POOLINGS, QUERY, SIMILARITIES, Recipe
from jbert.errors import UserError
from jbert.interop.tensor_files import read_tensors, write_weights
from jbert.storage.files import read_json, write_json
from jbert.storage.hub import Finder
from jbert.types import Params

MODULES = "modules.json"
TOKENIZER_FILE = "tokenizer_config.json"
_MODEL_FILE = "config_sentence_transformers.json"
_ENCODER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_FLAG_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_POOLING_FLAGS = {mode: f"pooling_mode_{flag}" for mode, flag in zip(POOLINGS, _FLAG_NAMES, strict=True)}
_ACTIVATIONS = {
    "identity": "linear.Identity",
    **{name.lower(): f"activation.{name}" for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
# Settings that change the vectors and that jbert does not follow, each with the value at which it does nothing.
_NEUTRAL = {
    "transformer_task": "feature-extraction",
    "module_input_name": "sentence_embedding",
    **dict.fromkeys(["use_residual", "query_length", "document_length", "query_expansion", "processing_kwargs"]),
    **dict.fromkeys(["tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"]),
}


def read_recipe(name: str, find: Finder, architecture: Architecture) -> tuple[Recipe | None, Params]:
    """Return the recipe and its dense layers. One that cannot be followed says so, and the model still loads."""
    if not (modules := find(MODULES)):
        return None, {}
    try:
        return _read(name, read_json(modules), find, architecture)
    except _UnsupportedError as error:
        reason = str(error)
    except (UserError, LookupError, TypeError, ValueError, AttributeError) as error:
        reason = f"damaged or missing files ({str(error).partition('. ')[0]})"
    return Recipe(architecture.max_positions, unsupported=reason), {}


def cross_encoder_files(find: Finder) -> dict[str, Any]:
    """Return the JSON files that a CrossEncoder has beside Transformers', by name. They hold its activation."""
    names = (MODULES, _MODEL_FILE, _ENCODER_FILES[0]) if find(MODULES) else ()
    return {name: read_json(file) for name in names if (file := find(name))}


def length_limit(files: Mapping[str, Any], positions: int) -> int:
    """Return the length at which a model with these JSON files cuts a text."""
    encoder, tokenizer = files.get(_ENCODER_FILES[0], {}), files.get(TOKENIZER_FILE, {})
    limit = encoder.get("max_seq_length") or tokenizer.get("model_max_length")
    return int(min(limit or positions, positions))


class _UnsupportedError(Exception):
    """A step of a recipe that jbert cannot follow. The message names it."""


def _settings(find: Finder, *names: str) -> dict[str, Any]:
    settings = dict(read_json(file)) if (file := next(filter(None, map(find, names)), None)) else {}
    for key, neutral in _NEUTRAL.items():
        if (settings.get(key) or neutral) != neutral:
            raise _UnsupportedError(f"{key}={settings[key]}")
    return settings


def _read(name: str, modules: Any, find: Finder, architecture: Architecture) -> tuple[Recipe | None, Params]:
    model = _settings(find, _MODEL_FILE)
    used = [module for module in modules if not module["type"].endswith(".Dropout")]
    steps = [(module["type"].rpartition(".")[2], module["path"]) for module in used]
    kinds = [kind for kind, _ in steps]
    if model.get("model_type") == "CrossEncoder":
        if kinds != ["Transformer"]:
            raise _UnsupportedError(f"a CrossEncoder's modules {', '.join(kinds)}")
        return None, {}
    normalize = kinds[-1] == "Normalize"
    if kinds[: len(kinds) - normalize] != ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]:
        raise _UnsupportedError(f"the modules {', '.join(kinds)}")
    if not all(module["type"].startswith("sentence_transformers.") for module in modules):
        raise _UnsupportedError("code of its own")

    encoder, pooling = _settings(find, *_ENCODER_FILES), _settings(find, f"{steps[1][1]}/config.json")
    if not pooling:
        raise LookupError(f"there is no {steps[1][1]}/config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    if not set(modes) <= set(POOLINGS):
        raise _UnsupportedError(f"the pooling {', '.join(modes)}")
    files = {_ENCODER_FILES[0]: encoder, TOKENIZER_FILE: _settings(find, TOKENIZER_FILE)}
    layers = [_read_dense(name, find, path) for kind, path in steps if kind == "Dense"]
    recipe = Recipe(
        max_length=length_limit(files, architecture.max_positions),
        prompts={role: str(text or "") for role, text in (model.get("prompts") or {}).items()},
        default_role=model.get("default_prompt_name"),
        lower_case=bool(encoder.get("do_lower_case")),
        pooling=modes,
        include_prompt=bool(pooling.get("include_prompt", True)),
        dense=tuple((len(layer["bias"]), activation) for activation, layer in layers),
        normalize=normalize,
        size=model.get("truncate_dim"),
        similarity=model["similarity_fn_name"] if model.get("similarity_fn_name") in SIMILARITIES else "cosine",
    )
    if [len(layer["kernel"]) for _, layer in layers] != recipe.widths(architecture.output_size)[:-1]:
        raise ValueError("a dense layer does not fit the one before")
    return recipe, {f"dense_{number}": layer for number, (_, layer) in enumerate(layers)}


def _read_dense(name: str, find: Finder, folder: str) -> tuple[str, Params]:
    function = _settings(find, f"{folder}/config.json").get("activation_function", "torch.nn.Tanh")
    activation = function.rpartition(".")[2].lower()
    if activation not in _ACTIVATIONS or not function.startswith("torch."):
        raise _UnsupportedError(f"the activation {function}")
    tensors = read_tensors(lambda file: find(f"{folder}/{file}"), f"{name}/{folder}")
    kernel = np.ascontiguousarray(tensors["linear.weight"].T, np.float32)
    return activation, {"kernel": kernel, "bias": np.float32(tensors.get("linear.bias", np.zeros(kernel.shape[1])))}


def write_recipe(folder: Path, recipe: Recipe, layers: Mapping[str, Params], hidden: int) -> None:
    """Write the recipe in the older spelling, which every version of sentence-transformers reads."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(recipe.dense)]
    if recipe.normalize:
        kinds.append("Normalize")
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / MODULES, modules)
    write_json(folder / _ENCODER_FILES[0], {"max_seq_length": recipe.max_length, "do_lower_case": recipe.lower_case})
    model = {"prompts": {QUERY: "", DOCUMENT: "", **recipe.prompts}, "default_prompt_name": recipe.default_role}
    write_json(folder / _MODEL_FILE, model | {"similarity_fn_name": recipe.similarity, "truncate_dim": recipe.size})

    pooling: dict[str, Any] = {flag: mode in recipe.pooling for mode, flag in _POOLING_FLAGS.items()}
    if list(recipe.pooling) != sorted(set(recipe.pooling), key=POOLINGS.index):  # an order that the flags cannot say
        pooling = {"pooling_mode": recipe.pooling}
    (folder / paths[1]).mkdir()
    pooling |= {"word_embedding_dimension": hidden, "include_prompt": recipe.include_prompt}
    write_json(folder / paths[1] / "config.json", pooling)
    for number, (size, activation) in enumerate(recipe.dense):
        layer, subfolder = layers[f"dense_{number}"], folder / paths[2 + number]
        subfolder.mkdir()
        settings = {"in_features": len(layer["kernel"]), "out_features": size, "bias": True}
        function = f"torch.nn.modules.{_ACTIVATIONS[activation]}"
        write_json(subfolder / "config.json", settings | {"activation_function": function})
        weight = np.ascontiguousarray(layer["kernel"].T)
        write_weights(subfolder, {"linear.weight": weight, "linear.bias": layer["bias"]})
