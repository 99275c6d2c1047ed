"""Write the files that Transformers' `AutoTokenizer` reads."""

import json
from pathlib import Path
from typing import Any

from jbert.storage.files import write_bytes, write_json
from jbert.tokenizer.markers import CTRL_CONTINUATION, ROBERTA_TOKENS, SPECIAL_TOKENS, WORD_END
from jbert.tokenizer.published import BERT, CLASSES, CTRL, GENERIC, GPT2, ROBERTA, WORDPIECE_DEFAULTS
from jbert.tokenizer.vocabulary import Vocabulary


def save(vocabulary: Vocabulary, folder: Path, max_length: int | None, with_types: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    template, pieces = vocabulary.template, vocabulary.pieces
    settings: dict[str, Any] = {f"{role}_token": token for role, token in vocabulary.tokens_by_role.items()}
    settings |= _class_settings(vocabulary, with_types)
    if vocabulary.is_ctrl:
        settings |= {"tokenizer_class": CTRL, "vocabulary_size": vocabulary.size}
        _write_ctrl_files(vocabulary, folder)
    if max_length and vocabulary.special.pad is None and template == "started":  # or Transformers takes no batches
        settings["pad_token"] = pieces[vocabulary.frame.between[0]]
    if template == "ended":
        settings["eos_token"] = pieces[vocabulary.end_id]
    if not with_types:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(folder / "tokenizer_config.json", settings | ({"model_max_length": max_length} if max_length else {}))
    if vocabulary.is_wordpiece:
        write_bytes(folder / "vocab.txt", "".join(f"{piece}\n" for piece in pieces).encode())
    write_bytes(folder / "tokenizer.json", vocabulary.backend.to_str(pretty=True).encode())


def _class_settings(vocabulary: Vocabulary, with_types: bool) -> dict[str, Any]:
    """Return the class under which Transformers gives this vocabulary's ids, with that class's settings."""
    template, description = vocabulary.template, vocabulary.description
    normalizer, pre_tokenizer, model = (description[part] or {} for part in ("normalizer", "pre_tokenizer", "model"))
    tokens = vocabulary.tokens_by_role if template == "plain" else vocabulary.special_tokens
    rules = (normalizer.get("type"), pre_tokenizer.get("type"), model["type"], tokens, vocabulary.pair_separators)
    has_words = model.get("ignore_merges") or vocabulary.added_word_ids
    generic = {"tokenizer_class": GENERIC, "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    if template == "plain" and rules == (None, "ByteLevel", "BPE", CLASSES[GPT2].tokens, 1) and not has_words:
        return {"tokenizer_class": GPT2, "add_prefix_space": pre_tokenizer["add_prefix_space"]}
    if template != "cls_first":
        # The fingerprint has the number of separators, which cannot be told from such a template's post-processor.
        padding = {"padding_side": "left"} if template == "cls_last" else {}
        return generic | {"pair_separators": vocabulary.pair_separators} | padding
    is_bert = rules == ("BertNormalizer", "BertPreTokenizer", "WordPiece", SPECIAL_TOKENS, 1)
    if is_bert and normalizer["clean_text"] and not has_words and WORDPIECE_DEFAULTS.items() <= model.items():
        return {
            "tokenizer_class": BERT,
            "do_lower_case": normalizer["lowercase"],
            "strip_accents": normalizer["strip_accents"],
            "tokenize_chinese_chars": normalizer["handle_chinese_chars"],
        }
    is_roberta = rules == (None, "ByteLevel", "BPE", ROBERTA_TOKENS, 2) and pre_tokenizer["use_regex"]
    if is_roberta and not has_words and not with_types:
        return {"tokenizer_class": ROBERTA, "add_prefix_space": pre_tokenizer["add_prefix_space"]}
    return generic


def _write_ctrl_files(vocabulary: Vocabulary, folder: Path) -> None:
    model = vocabulary.description["model"]

    def respelt(piece: str) -> str:
        if piece == model["unk_token"]:
            return piece
        return piece.removesuffix(WORD_END) if piece.endswith(WORD_END) else piece + CTRL_CONTINUATION

    ids = {respelt(piece): index for index, piece in enumerate(vocabulary.pieces) if piece}
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    write_bytes(folder / "vocab.json", json.dumps(ids).encode())
    write_bytes(folder / "merges.txt", f"#version: 0.2\n{merges}".encode())
