"""Run an export once in the software that it is for. Where that is not installed, ModuleNotFoundError says so."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jbert.data.rows.sequences import Shape, join, to_batch
from jbert.interop import stablehlo
from jbert.loading.weights import Weights
from jbert.storage.files import read_json

Arrays = dict[str, np.ndarray]
Trial = Callable[[Path, Arrays], tuple[str, Arrays]]  # the runtime's name, and what it computed

_PAST_THE_WINDOW = 16  # tokens


def inputs_for(weights: Weights) -> Arrays:
    """Return two pairs. One is padded, and one is longer than the widest window, so that a missing window shows."""
    tokenizer, network, architecture = weights.tokenizer, weights.network, weights.network.architecture
    length = min(max(architecture.layer_windows) + _PAST_THE_WINDOW, architecture.max_positions)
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
        "input_ids": np.where(tokens.segment_ids, tokens.ids, tokenizer.special.padding or 0),
        "attention_mask": tokens.segment_ids,
        "token_type_ids": tokens.type_ids if architecture.sentence_types > 1 else np.zeros_like(tokens.ids),
    }
    if (is_global := network.global_tokens(tokens)) is not None:
        inputs["global_attention_mask"] = is_global
    return {name: np.asarray(rows, np.int32) for name, rows in inputs.items()}


def difference(actual: np.ndarray, expected: Any, real: np.ndarray) -> float:
    """Return the largest error, relative to the largest output, leaving out the worst twentieth of a row's tokens.

    ModernBERT magnifies float32's rounding fifty times at a rare token, but a wrong window moves nearly all of them.
    """
    expected = np.asarray(expected)
    errors = np.abs(actual.reshape(expected.shape) - expected)
    if expected.ndim == 3:
        rows = [row[is_real].max(axis=-1) for row, is_real in zip(errors, real > 0, strict=True)]
        errors = np.array([np.quantile(row, 0.95, method="higher") for row in rows])
        expected = expected[real > 0]
    return float(np.nan_to_num(errors.max() / max(np.abs(expected).max(), 1), nan=np.inf))


def in_transformers(folder: Path, inputs: Arrays) -> tuple[str, Arrays]:
    import torch
    import transformers

    settings = read_json(folder / "config.json")
    kind = getattr(transformers, settings["architectures"][0])
    with contextlib.redirect_stderr(io.StringIO()):  # hides its progress bar
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it reports a pooler that the model does not have
        try:
            model = kind.from_pretrained(folder)
        finally:
            transformers.logging.set_verbosity(verbosity)
    takes_choices = kind.__name__.endswith(("MultipleChoice", "DoubleHeadsModel"))
    shape = (1, *inputs["input_ids"].shape) if takes_choices else inputs["input_ids"].shape
    arguments = {name: torch.tensor(rows).long().reshape(shape) for name, rows in inputs.items()}
    if "type_vocab_size" not in settings and settings["model_type"] != "xlnet":
        arguments.pop("token_type_ids", None)
    if kind.__name__.endswith("DoubleHeadsModel"):
        # No mask is needed to hide the padding after that token, and GPT's class cannot take one with choices.
        arguments["mc_token_ids"] = arguments.pop("attention_mask").sum(dim=-1) - 1
    with torch.no_grad():
        outputs = dict(model(**arguments, output_hidden_states=True))
    # A Reformer lists only one of its two streams.
    has_states = "hidden_states" in outputs and settings["model_type"] != "reformer"
    computed = {"last_hidden_state": outputs["hidden_states"][-1]} if has_states else {}
    if "start_logits" in outputs:
        computed["logits"] = torch.stack([outputs["start_logits"], outputs["end_logits"]], dim=-1)
    names = {name: name for name in ("seq_relationship_logits", "sop_logits", "last_hidden_state")}
    names["prediction_logits"] = "logits"
    names["logits"] = "seq_relationship_logits" if "NextSentence" in kind.__name__ else "logits"
    names["mc_logits"] = "logits"  # after the language model's, which it replaces
    computed |= {name: outputs[hf_name] for hf_name, name in names.items() if hf_name in outputs}
    return f"Transformers {transformers.__version__}", {name: value.numpy() for name, value in computed.items()}


def in_onnx_runtime(folder: Path, inputs: Arrays) -> tuple[str, Arrays]:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    outputs = session.run(None, {entry.name: inputs[entry.name].astype(np.int64) for entry in session.get_inputs()})
    names = [entry.name for entry in session.get_outputs()]
    return f"ONNX Runtime {onnxruntime.__version__}", dict(zip(names, outputs, strict=True))


def in_jax(folder: Path, inputs: Arrays) -> tuple[str, Arrays]:
    program = jax.export.deserialize(bytearray((folder / stablehlo.FOR_JAX).read_bytes()))
    computed = program.call(*(inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids")))
    return f"JAX {jax.__version__}", jax.device_get(computed)
