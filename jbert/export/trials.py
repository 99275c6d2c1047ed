"""Run an export once in the software that it is for. Where that is not installed, ModuleNotFoundError says so."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jbert.interop import stablehlo
from jbert.storage.files import read_json

Arrays = dict[str, np.ndarray]
Trial = Callable[[Path, Arrays], tuple[str, Arrays]]  # the runtime's name, and what it computed


def in_transformers(folder: Path, inputs: Arrays) -> tuple[str, Arrays]:
    import torch
    import transformers

    settings = read_json(folder / "config.json")
    kind = getattr(transformers, settings["architectures"][0])
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it reports a pooler that the model does not have
        try:
            model = kind.from_pretrained(folder)
        finally:
            transformers.logging.set_verbosity(verbosity)
    takes_choices = kind.__name__.endswith(("MultipleChoice", "DoubleHeadsModel"))
    shape = (1, *inputs["input_ids"].shape) if takes_choices else inputs["input_ids"].shape
    given = {name: torch.tensor(rows).long().reshape(shape) for name, rows in inputs.items()}
    if "type_vocab_size" not in settings and settings["model_type"] != "xlnet":
        given.pop("token_type_ids", None)
    if kind.__name__.endswith("DoubleHeadsModel"):
        # No mask is needed to hide the padding after that token, and GPT's class cannot take one with choices.
        given["mc_token_ids"] = given.pop("attention_mask").sum(dim=-1) - 1
    with torch.no_grad():
        outputs = dict(model(**given, output_hidden_states=True))
    # A Reformer lists only one of its two streams.
    has_states = "hidden_states" in outputs and settings["model_type"] != "reformer"
    found = {"last_hidden_state": outputs["hidden_states"][-1]} if has_states else {}
    if "start_logits" in outputs:
        found["logits"] = torch.stack([outputs["start_logits"], outputs["end_logits"]], dim=-1)
    names = {
        "prediction_logits": "logits",
        "seq_relationship_logits": "seq_relationship_logits",
        "sop_logits": "sop_logits",
        "last_hidden_state": "last_hidden_state",
    }
    names["logits"] = "seq_relationship_logits" if "NextSentence" in kind.__name__ else "logits"
    names["mc_logits"] = "logits"  # after the language model's, which it replaces
    found |= {ours: outputs[theirs] for theirs, ours in names.items() if theirs in outputs}
    return f"Transformers {transformers.__version__}", {name: value.numpy() for name, value in found.items()}


def in_onnx_runtime(folder: Path, inputs: Arrays) -> tuple[str, Arrays]:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    found = session.run(None, {entry.name: inputs[entry.name].astype(np.int64) for entry in session.get_inputs()})
    names = [entry.name for entry in session.get_outputs()]
    return f"ONNX Runtime {onnxruntime.__version__}", dict(zip(names, found, strict=True))


def in_jax(folder: Path, inputs: Arrays) -> tuple[str, Arrays]:
    program = jax.export.deserialize(bytearray((folder / stablehlo.FOR_JAX).read_bytes()))
    found = program.call(*(inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids")))
    return f"JAX {jax.__version__}", jax.device_get(found)
