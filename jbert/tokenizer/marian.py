"""Marian's tokenizer: a SentencePiece model for each side, and one list of ids for the pieces of both."""

import copy
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from jbert.errors import UserError, first_line
from jbert.storage import hub
from jbert.storage.files import read_json, write_bytes, write_json
from jbert.tokenizer.markers import WORD_START
from jbert.tokenizer.published import MARIAN
from jbert.tokenizer.tokenizer import Tokenizer

MODEL_FILES = ("source.spm", "target.spm")

_ROLES = {"unk": "<unk>", "pad": "<pad>", "eos": "</s>"}
_SPECIAL = re.compile(f"({'|'.join(_ROLES.values())})")
_LANGUAGE = re.compile(r"(>>.*?<<)?(.*)", re.DOTALL)


class MarianTokenizer(Tokenizer):
    """A tokenizer that splits with SentencePiece, as `tokenizers` cannot give an unknown piece another side's id."""

    def __init__(
        self, ids: Mapping[str, int], models: Sequence[bytes], name: str, languages: Mapping[str, Any]
    ) -> None:
        import sentencepiece

        pieces = sorted(ids, key=ids.__getitem__)
        if [ids[piece] for piece in pieces] != list(range(len(pieces))):
            raise ValueError("its ids have gaps")
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, 0.0) for piece in pieces], ids["<unk>"]))
        backend.decoder = tokenizers.decoders.Metaspace(WORD_START)
        super().__init__(backend, name, _ROLES, pair_separators=1, has_type_ids=False)
        self._set_template("ended")
        self._ids, self._models, self.languages = ids, models, languages
        splitters = [sentencepiece.SentencePieceProcessor(model_proto=model) for model in models]
        self._splitter, self._target_splitter = splitters

    @property
    def for_targets(self) -> Tokenizer:
        other = copy.copy(self)
        other._splitter = self._target_splitter
        return other

    def ids_of(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._ids.get(piece, self.unk_id) for piece in self._split(text)] for text in texts]

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        first, second = self.ids_of([text, pair or ""])
        return [*first, *second, self.end_id]

    def with_special(self, tokens: Sequence[str]) -> Tokenizer:
        ids = dict(self._ids)
        for token in tokens:
            ids.setdefault(token, len(ids))
        return MarianTokenizer(ids, self._models, self.name, self.languages)

    def ids_and_offsets(self, texts: Sequence[str]) -> NoReturn:
        raise UserError(f"{self.name} has a Marian tokenizer, which gives no offsets. Leave out the spans.")

    @property
    def _corpus_encoder(self) -> NoReturn:
        raise UserError(f"{self.name} is a Marian tokenizer, which serves only for pairs of texts. Pass another.")

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join([json.dumps(self.pieces).encode(), *self._models])).hexdigest()[:16]

    def save(self, folder: Path, max_length: int | None = None, with_types: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"tokenizer_class": MARIAN, **self.languages, "model_max_length": max_length or 512}
        write_json(folder / "tokenizer_config.json", settings)
        write_json(folder / "vocab.json", dict(self._ids))
        for name, model in zip(MODEL_FILES, self._models, strict=True):
            write_bytes(folder / name, model)

    def _split(self, text: str) -> list[str]:
        pieces = []
        for number, part in enumerate(_SPECIAL.split(text)):
            if number % 2:
                pieces.append(part)
            elif match := _LANGUAGE.fullmatch(part):
                pieces += [*filter(None, [match[1]]), *self._splitter.encode(match[2], out_type=str)]
        return pieces


def read_marian(find: hub.Finder, settings: Mapping[str, Any], name: str) -> MarianTokenizer:
    if settings.get("separate_vocabs"):
        raise UserError(f"{name} has a vocabulary for each side, and jbert knows only a joint one. Pass another model.")
    paths = []
    for file in ("vocab.json", *MODEL_FILES):
        if not (path := find(file)):
            raise UserError(f"{name} has a Marian tokenizer without its {file}. Put that there.")
        paths.append(path)
    languages = {key: settings.get(key) for key in ("source_lang", "target_lang")}
    try:
        return MarianTokenizer(read_json(paths[0]), [path.read_bytes() for path in paths[1:]], name, languages)
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{name} has a damaged tokenizer ({first_line(error)}). Fetch it again.") from None
