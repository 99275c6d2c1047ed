"""Write a Hugging Face folder, with tensors named by a family's table."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from jbert.files import write_json
from jbert.tokenizer import Tokenizer
from jbert.types import Params

_LEAF_NAMES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}


def to_tensors(params: Params, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    tensors = {}
    for (*module, leaf), value in flatten_dict(params).items():
        pattern = "/".join("{}" if part.isdigit() else part for part in module)
        name = names[pattern].format(*filter(str.isdigit, module))
        # PyTorch keeps a linear layer as [out, in].
        tensors[f"{name}.{_LEAF_NAMES[leaf]}"] = np.ascontiguousarray(value.T if leaf == "kernel" else value)
    return tensors


def write_folder(folder: Path, tensors: dict[str, np.ndarray], config: dict[str, Any], tokenizer: Tokenizer) -> None:
    write_json(folder / "config.json", config)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors makes it private
    tokenizer.save(folder, max_length=config["max_position_embeddings"])
