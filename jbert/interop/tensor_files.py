"""Read a Hugging Face folder's weights, as safetensors or PyTorch's pickle, whole or in shards; and write them."""

from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from jbert.errors import UserError, first_line
from jbert.interop.torch_files import read_torch_file
from jbert.storage.files import read_json
from jbert.storage.hub import Finder

_OTHER_LIBRARIES = {"tf_model.h5": ("TensorFlow", "from_tf"), "flax_model.msgpack": ("Flax", "from_flax")}
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def read_tensors(find: Finder, source: str) -> dict[str, np.ndarray]:
    for name, read in {"model.safetensors": _read_safetensors, "pytorch_model.bin": read_torch_file}.items():
        if whole := find(name):
            return read(whole)
        if index := find(f"{name}.index.json"):
            tensors: dict[str, np.ndarray] = {}
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if not (path := Path(shard).name == shard and find(shard)):
                    raise UserError(f"{source} lacks {shard}, which its {index.name} lists. Fetch the model again.")
                tensors |= read(path)
            return tensors
    for name, (library, option) in _OTHER_LIBRARIES.items():
        if find(name) or find(f"{name}.index.json"):
            raise UserError(
                f"{source} holds only a {library} checkpoint, {name}. Convert it with Transformers 4: load it with "
                f"`from_pretrained(MODEL, {option}=True)`, and write it with `save_pretrained`."
            )
    raise UserError(f"{source} has no model.safetensors or pytorch_model.bin. Pass a model with its weights.")


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        entries = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is damaged or cut short ({first_line(error)}). Fetch it again; in a clone, run `git lfs pull`."
        ) from None
    return {
        name: np.frombuffer(entry["data"], _FLOAT_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in entries
        if entry["dtype"] in _FLOAT_TYPES
    }


def write_weights(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    (path := folder / "model.safetensors").touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # this is how it reports a full disk
        raise OSError(f"{path.name} could not be written ({first_line(error)})") from None
    path.chmod(mode)  # safetensors makes it private
