"""The files that Transformers' `AutoTokenizer` reads."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from jbert.storage.files import write_bytes, write_json
from jbert.tokenizer.ctrl import ctrl_files
from jbert.tokenizer.published import CTRL, class_settings

if TYPE_CHECKING:
    from jbert.tokenizer.tokenizer import Tokenizer


def save(
    tokenizer: "Tokenizer", backend: tokenizers.Tokenizer, folder: Path, max_length: int | None, with_types: bool
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    template, pieces = tokenizer.template, tokenizer.pieces
    settings: dict[str, Any] = {f"{role}_token": token for role, token in tokenizer.tokens_by_role.items()}
    tokens = tokenizer.tokens_by_role if template == "plain" else tokenizer.special_tokens
    settings |= class_settings(tokenizer.description, tokens, tokenizer.pair_separators, with_types, template)
    if tokenizer.is_ctrl:
        settings |= {"tokenizer_class": CTRL, "vocabulary_size": tokenizer.size}
        for name, content in ctrl_files(pieces, tokenizer.description["model"]).items():
            write_bytes(folder / name, content.encode())
    if max_length and tokenizer.special.pad is None and template == "started":  # or Transformers takes no batches
        settings["pad_token"] = pieces[tokenizer.frame.between[0]]
    if template == "ended":
        settings["eos_token"] = pieces[tokenizer.end_id]
    if not with_types:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(folder / "tokenizer_config.json", settings | ({"model_max_length": max_length} if max_length else {}))
    if tokenizer.is_wordpiece:
        write_bytes(folder / "vocab.txt", "".join(f"{piece}\n" for piece in pieces).encode())
    write_bytes(folder / "tokenizer.json", backend.to_str(pretty=True).encode())
