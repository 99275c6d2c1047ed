"""Find a tokenizer in a folder, a file or on the Hugging Face hub."""

import logging
from pathlib import Path
from typing import Any

import tokenizers

from jbert.errors import UserError, first_line
from jbert.storage import hub
from jbert.storage.files import read_json, to_path
from jbert.tokenizer.markers import ROBERTA_TOKENS, SPECIAL_TOKENS
from jbert.tokenizer.published import ALBERT, BERT, ROBERTA, XLM_ROBERTA, apply_rules, tokenizer_class
from jbert.tokenizer.tokenizer import SpecialTokens, Tokenizer
from jbert.tokenizer.vocabulary_files import from_merges, from_sentencepiece, from_vocab_txt, read_text

log = logging.getLogger(__name__)

TOKENIZER_FOLDER = "tokenizer"  # inside a work directory or a token store

# These hold no rules, and each belongs to one class.
_CLASS_OF_FILE = {"vocab.json": ROBERTA, "spiece.model": ALBERT, "sentencepiece.bpe.model": XLM_ROBERTA}
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", *_CLASS_OF_FILE)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(source: str | Path) -> Tokenizer:
    """`source` is a work directory, a store, a Hugging Face folder, a vocabulary file or a hub name."""
    path = to_path(source)
    if path.is_file():
        return _read(path, hub.in_folder(path.parent), str(source))
    if path.is_dir():
        find = hub.in_folder(path / TOKENIZER_FOLDER if (path / TOKENIZER_FOLDER).is_dir() else path)
    elif hub.is_hub_name(str(source)):
        find = hub.on_hub(str(source))
    else:
        raise UserError(f"The tokenizer {source} does not exist. Pass a folder, a vocab.txt or a hub name.")
    file = next(filter(None, map(find, _VOCABULARY_FILES)), None)
    if file is None:
        where = "" if path.is_dir() else " here or on the Hugging Face hub, or the hub cannot be reached"
        raise UserError(
            f"{source} has no tokenizer.json or vocab.txt, nor any of {', '.join(_CLASS_OF_FILE)}{where}. "
            "Check the name, or pass a folder that holds one."
        )
    return _read(file, find, str(source))


def _read(file: Path, find: hub.Finder, name: str) -> Tokenizer:
    def optional(name: str) -> dict[str, Any]:
        content = read_json(found) if (found := find(name)) else {}
        if not isinstance(content, dict):
            raise UserError(f"{found} is not a JSON object. Restore it from a copy.")
        return content

    settings = optional("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # which took the place of this file
        settings |= optional("special_tokens_map.json")
    model_type = None if settings.get("tokenizer_class") else optional("config.json").get("model_type")
    kind = tokenizer_class(settings, model_type) or _CLASS_OF_FILE.get(file.name)
    named = {role: token for role in SpecialTokens._fields if (token := settings.get(f"{role}_token"))}
    special = {role: token["content"] if isinstance(token, dict) else token for role, token in named.items()}

    backend = _backend(file, find, kind, settings, special.get("unk", SPECIAL_TOKENS["unk"]))
    is_wordpiece = isinstance(backend.model, tokenizers.models.WordPiece)
    described: list[dict[str, Any]] = []
    if file.name in _CLASS_OF_FILE or file.suffix != ".json":
        if is_wordpiece and kind not in (BERT, None):
            log.warning(f"{name} asks for a {kind}, and is read with BERT's own rules, so its ids may differ.")
        added = optional("added_tokens.json")
        backend.add_tokens(sorted(added, key=added.__getitem__))
        described = [
            token | {"special": True}
            for role, token in named.items()
            if isinstance(token, dict) and role in SPECIAL_TOKENS
        ]
    apply_rules(backend, kind, settings)
    if is_wordpiece:
        return Tokenizer(backend, name, special)

    # These say, for one, whether the mask token takes in the space before it.
    listed = settings.get("added_tokens_decoder", {})
    for token in [*described, *(listed[index] for index in sorted(listed, key=int))]:
        flags = {flag: token[flag] for flag in _FLAGS if flag in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    if kind in (ROBERTA, XLM_ROBERTA):
        return Tokenizer(backend, name, ROBERTA_TOKENS | special, pair_separators=2)
    return Tokenizer(backend, name, special)


def _backend(
    file: Path, find: hub.Finder, kind: str | None, settings: dict[str, Any], unknown: str
) -> tokenizers.Tokenizer:
    if kind != _CLASS_OF_FILE.get(file.name, kind):
        raise UserError(
            f"{file} belongs to a {kind}, whose rules jbert does not know. "
            "Save the tokenizer again with Transformers, which writes a tokenizer.json."
        )
    merges = find("merges.txt") if file.name == "vocab.json" else None
    if file.name == "vocab.json" and not merges:
        raise UserError(f"{file} has no merges.txt beside it. Put it there, or pass a tokenizer.json.")
    try:
        if merges:
            return from_merges(file, merges)
        if file.name in _CLASS_OF_FILE:
            return from_sentencepiece(file, _CLASS_OF_FILE[file.name])
        if file.suffix == ".json":
            return tokenizers.Tokenizer.from_str(read_text(file))
        return from_vocab_txt(file, settings, unknown)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(
            f"{file} is not a vocabulary ({first_line(error)}). Pass a tokenizer.json, or a vocab.txt in UTF-8."
        ) from None
