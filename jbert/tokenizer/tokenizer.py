"""One interface over WordPiece, SentencePiece and byte-level BPE vocabularies."""

import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import tokenizers

from jbert.config.values import Template
from jbert.errors import UserError
from jbert.tokenizer import byte_level
from jbert.tokenizer.batches import padded_batch
from jbert.tokenizer.markers import CONTINUATION, ROBERTA_TOKENS, SPECIAL_TOKENS, WORD_END, WORD_START
from jbert.tokenizer.saving import save
from jbert.tokenizer.templates import Frame

# These scripts put no spaces between words, so a run of them would be one "word" too long ever to mask.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_PUNCTUATION = regex.compile(r"\p{P}")
_WORD_BY_WORD_SPLITTERS = [
    {"BertPreTokenizer"},
    {"Split", "BertPreTokenizer"},
    {"WhitespaceSplit", "Metaspace", "Split"},
]
_BLOCK_CHARACTERS, _LONGEST_WORD = 2**13, 2**16
_REMEMBERED_WORDS = 400_000  # about 60 MB
_RULES = ("normalizer", "pre_tokenizer", "model")
_FIX = "Pass the tokenizer of BERT or of one of its successors, or learn one with `jbert vocab`."


class SpecialTokens(NamedTuple):
    """The id in each role, where the vocabulary has one. A task asks for those that it needs."""

    pad: int | None = None
    unk: int | None = None
    cls: int | None = None
    sep: int | None = None
    mask: int | None = None
    bos: int | None = None
    eos: int | None = None

    @property
    def start(self) -> int | None:
        """What a decoder's documents open with. Without a token for that, the end of the one before serves."""
        return next((own for own in (self.bos, self.cls, self.eos) if own is not None), None)

    @property
    def end(self) -> int | None:
        return self.sep if self.eos is None else self.eos


class Tokenizer:
    """[CLS], [SEP] and the like stand for the special tokens in those roles, however the vocabulary spells them."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        name: str,
        special_tokens: Mapping[str, str] | None = None,
        pair_separators: int | None = None,
        has_type_ids: bool = True,
        size: int | None = None,
    ) -> None:
        """A role that is not given goes to BERT's or RoBERTa's token, and a pair is laid out as the backend does it.

        With a `size`, as CTRL has, the backend's ids from there on stand for unknown text.
        """
        self.name, self._backend = name, backend
        self.has_type_ids = has_type_ids  # without them, a pair's second text has type 0 like its first
        vocabulary = backend.get_vocab()
        named = dict(special_tokens or {})
        is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
        # Other kinds of BPE do not show where words start, which masking must know, so only decoders may have them.
        is_decoders = isinstance(backend.model, tokenizers.models.BPE) and "unk" in named and "mask" not in named
        if not (self.is_wordpiece or self.is_byte_level or is_unigram or is_decoders):
            raise UserError(f"{name} is not a WordPiece, unigram SentencePiece or byte-level BPE vocabulary. {_FIX}")
        ends = {role: vocabulary.get(named.pop(role)) if role in named else None for role in ("bos", "eos")}
        if missing := [token for token in named.values() if token not in vocabulary]:
            raise UserError(f"{name} is not a vocabulary with {', '.join(missing)}. {_FIX}")
        self.special_tokens: dict[str, str] = {}
        for role in SPECIAL_TOKENS:
            spellings = named.get(role), SPECIAL_TOKENS[role], ROBERTA_TOKENS[role]
            if token := next((token for token in spellings if token in vocabulary), None):
                self.special_tokens[role] = token
        self.special = SpecialTokens(**ends, **{role: vocabulary[token] for role, token in self.special_tokens.items()})
        if self.special.unk is None and not self.is_byte_level:  # so some text could not be encoded at all
            self.require(list(SPECIAL_TOKENS))
        self.pair_separators = pair_separators or (2 if backend.num_special_tokens_to_add(True) == 4 else 1)
        self.size: int = size or max(vocabulary.values()) + 1
        self.is_ctrl = size is not None
        self.pieces = [""] * self.size
        for piece, index in vocabulary.items():
            if index < self.size:
                self.pieces[index] = piece

        backend.no_padding()
        backend.no_truncation()
        # Adding a token again would reset its flags, by which a mask token takes in the space before it.
        marked = self._special_pieces()
        backend.add_special_tokens([token for token in self.special_tokens.values() if token not in marked])
        self._set_template("plain" if None in (self.special.cls, self.special.sep) else "cls_first")
        self._ids_by_word: dict[str, bytes] = {}
        self.description = json.loads(backend.to_str())

    def with_type_ids(self, has_type_ids: bool) -> "Tokenizer":
        other = copy.copy(self)
        other.has_type_ids = has_type_ids
        return other

    def with_template(self, template: Template) -> "Tokenizer":
        if template == self.template:
            return self
        other = copy.copy(self)
        other._backend = copy.copy(self._backend)
        other._set_template(template)
        return other

    def require(self, roles: Sequence[str]) -> list[int]:
        """The ids of the special tokens in these roles, or a refusal."""
        ids = [getattr(self.special, role) for role in roles]
        if missing := [SPECIAL_TOKENS.get(role, role) for role, own in zip(roles, ids, strict=True) if own is None]:
            raise UserError(f"{self.name} is not a vocabulary with {', '.join(missing)}. {_FIX}")
        return ids

    @property
    def pad_id(self) -> int:
        return self.require(["pad"])[0]

    @property
    def unk_id(self) -> int:
        return self.require(["unk"])[0]

    @property
    def cls_id(self) -> int:
        return self.require(["cls"])[0]

    @property
    def sep_id(self) -> int:
        return self.require(["sep"])[0]

    @property
    def mask_id(self) -> int:
        return self.require(["mask"])[0]

    @property
    def end_id(self) -> int:
        return self.sep_id if self.special.eos is None else self.special.eos

    @property
    def for_targets(self) -> "Tokenizer":
        """The one that reads what an encoder-decoder is to write."""
        return self

    def _set_template(self, template: Template) -> None:
        self.template, self.frame = template, self._frame(template)
        processor: tokenizers.processors.PostProcessor = self.frame.processor(self.pieces)
        if self.is_byte_level:
            trimming = tokenizers.processors.ByteLevel(trim_offsets=True)
            trimming.add_prefix_space = getattr(self._backend.pre_tokenizer, "add_prefix_space", False)
            processor = tokenizers.processors.Sequence([trimming, processor])
        self._backend.post_processor = processor

    def _frame(self, template: Template) -> Frame:
        if template == "plain":
            return Frame()
        if template == "started":
            # GPT's authors added tokens for this. The unknown token serves as well, since ordinary text has none.
            start, end = (self.unk_id if own is None else own for own in (self.special.start, self.special.end))
            return Frame((start,), (end,))
        if template == "ended":
            return Frame((), (self.end_id,), (self.end_id,))
        cls, sep = self.require(["cls", "sep"])
        if template == "cls_last":
            return Frame((), (sep,) * self.pair_separators, (sep, cls), last_type=2)
        return Frame((cls,), (sep,) * self.pair_separators, (sep,))

    def _special_pieces(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}

    def _known(self, ids: list[int]) -> list[int]:
        return [index if index < self.size else self.unk_id for index in ids] if self.is_ctrl else ids

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        """Ids with [CLS] and [SEP]. The mask token may be written in the text."""
        return self._known(self._backend.encode(text, pair).ids)

    def encode_batch(
        self, texts: Iterable[str], pairs: Iterable[str] | None = None, max_length: int | None = None
    ) -> dict[str, np.ndarray]:
        """The inputs of `Model.module`, padded at the end to the longest; or cut and padded to `max_length`."""
        return padded_batch(self, texts, pairs, max_length)

    def type_ids(self, text: str, pair: str) -> list[int]:
        return list(self._backend.encode(text, pair).type_ids)

    def ids_of(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode`, without [CLS] and [SEP]."""
        return [self._known(own.ids) for own in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def first_ids_of(self, texts: Sequence[str], count: int) -> list[list[int]]:
        """As `ids_of`, but a very long text is only read until it has given more than `count` ids."""
        block = max(_BLOCK_CHARACTERS, 32 * count)
        found = self.ids_of([text if len(text) <= block else "" for text in texts])
        for ids, text in zip(found, texts, strict=True):
            start = 0
            while len(text) > block and len(ids) <= count and start < len(text):
                # Between words, unless the text has no spaces at all.
                space = text.find(" ", start + block, start + _LONGEST_WORD)
                stop = start + max(block, _LONGEST_WORD) if space < 0 else space
                (more,) = self.ids_of([text[start:stop]])
                is_same_unknown_word = start and text[start] != " " and ids[-1:] == more[:1] == [self.special.unk]
                ids += more[1:] if is_same_unknown_word else more
                start = stop
        return [ids[: count + 1] for ids in found]

    def ids_of_words(self, words: Sequence[str]) -> list[list[int]]:
        """As `ids_of`, for words as they stand in running text, after a space."""
        return self.ids_of([f" {word}" if word and self.is_byte_level else word for word in words])

    def ids_and_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        """As `ids_of`, with each piece's first character and the one after its last. White space is left out."""
        found = []
        for text, encoding in zip(texts, self._backend.encode_batch(texts, add_special_tokens=False), strict=True):
            offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
            if not self.is_wordpiece:
                visible = np.flatnonzero([*(not character.isspace() for character in text), True])
                offsets[:, 0] = np.minimum(visible[np.searchsorted(visible, offsets[:, 0])], offsets[:, 1])
            found.append((self._known(encoding.ids), offsets))
        return found

    def decode(self, ids: Sequence[int]) -> str:
        """A piece by itself comes without the space that marks it as the start of a word."""
        text = str(self._backend.decode([int(index) for index in ids], skip_special_tokens=False))
        return text.removeprefix(" ") if len(ids) == 1 and text.strip() else text

    def continuation(self, prompt: Sequence[int], added: Sequence[int]) -> str:
        """The text that the added tokens put after a prompt, without special ones. It may start with a space."""
        before, whole = (
            self._backend.decode(list(ids), skip_special_tokens=True) for ids in (prompt, [*prompt, *added])
        )
        return str(whole.removeprefix(before) if whole.startswith(before) else self._backend.decode(list(added)))

    def text_of(self, ids: Sequence[int]) -> str:
        """A whole text, without special tokens."""
        return str(self._backend.decode(list(ids), skip_special_tokens=True)).strip()

    def spell(self, pieces: Sequence[str]) -> list[list[int]]:
        """This vocabulary's ids for the pieces that `with_words` added to a copy of it."""
        return self.ids_of([self._backend.decoder.decode([piece]) if self.is_byte_level else piece for piece in pieces])

    def encode_corpus(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and each sentence's length. A "[SEP]" in a corpus is ordinary text."""
        if not sentences or not self._encodes_word_by_word:
            return self._encode_each(sentences)
        # Words repeat so often that encoding each only once is several times faster.
        if len(self._ids_by_word) > _REMEMBERED_WORDS:
            self._ids_by_word = {}  # and not cleared, as another thread may be reading it
        known, words = self._ids_by_word, [sentence.split(" ") for sentence in sentences]
        new = list(set().union(*words).difference(known))
        ids, sizes = self._encode_each(new)
        content, ends = ids.tobytes(), (np.append(0, np.cumsum(sizes)) * ids.itemsize).tolist()
        known.update(zip(new, (content[start:stop] for start, stop in itertools.pairwise(ends)), strict=True))
        encoded = [b"".join(map(known.__getitem__, own)) for own in words]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded)) // ids.itemsize
        return np.frombuffer(bytearray().join(encoded), self.id_type), lengths

    def _encode_each(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = [self._known(own.ids) for own in self._literal_backend.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return np.fromiter(itertools.chain.from_iterable(ids), self.id_type, lengths.sum()), lengths

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        if isinstance(backend.model, tokenizers.models.Unigram):
            # The model would match a special token as a piece like any other, unless its last character is parted off.
            ends = (f"(?<={regex.escape(t[:-1])}){regex.escape(t[-1])}" for t in sorted(self._special_pieces()))
            parting = tokenizers.pre_tokenizers.Split(tokenizers.Regex("|".join(ends)), "merged_with_next")
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*_steps(backend.pre_tokenizer), parting])
        return backend

    @functools.cached_property
    def _encodes_word_by_word(self) -> bool:
        """Whether nothing in the rules reaches across a space."""

        def kinds(part: str) -> set[str]:
            rule = self.description[part] or {}
            return {step.get("type") for step in rule.get("normalizers") or rule.get("pretokenizers") or [rule]}

        return (
            kinds("normalizer") <= {"BertNormalizer", "NFC"}
            and kinds("pre_tokenizer") in _WORD_BY_WORD_SPLITTERS
            and not any(" " in self.pieces[index] for index in self._added_words)
        )

    @property
    def id_type(self) -> np.dtype:
        return np.dtype("<u2" if self.size <= 2**16 else "<u4")

    @property
    def is_wordpiece(self) -> bool:
        return isinstance(self._backend.model, tokenizers.models.WordPiece)

    @functools.cached_property
    def is_byte_level(self) -> bool:
        """Whether pieces are bytes, so that no text is unknown and a space is part of the word after it."""
        return isinstance(self._backend.model, tokenizers.models.BPE) and any(
            isinstance(step, tokenizers.pre_tokenizers.ByteLevel) for step in _steps(self._backend.pre_tokenizer)
        )

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        """For each id, whether it is a piece of text and not a special token."""
        special = self._special_pieces()
        return np.array([bool(piece) and piece not in special for piece in self.pieces])

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        """For each id, whether whole-word masking takes it as the start of a word."""

        def starts(piece: str) -> bool:
            if self.description["model"].get("end_of_word_suffix"):  # as many pieces end a word as start one
                return piece.endswith(WORD_END)
            if self.is_wordpiece:
                return not piece.startswith(CONTINUATION) or bool(_UNSPACED.match(piece, len(CONTINUATION)))
            first = byte_level.first_character(piece) if self.is_byte_level else piece[:1].replace(WORD_START, " ")
            return first.isspace() or bool(_UNSPACED.match(first) or _PUNCTUATION.match(first))

        return np.array([starts(piece) or index in self._added_words for index, piece in enumerate(self.pieces)])

    @functools.cached_property
    def _added_words(self) -> set[int]:
        return {index for index, token in self._backend.get_added_tokens_decoder().items() if not token.special}

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def with_words(self, words: Sequence[str], name: str) -> "Tokenizer":
        """A copy with an id for each new word. They match whole words only, so all other text keeps its ids."""
        if self.is_ctrl:
            raise UserError(f"{self.name} is CTRL's vocabulary, which has no ids to spare. Learn a new one instead.")
        if self.is_byte_level:
            backend = byte_level.with_whole_words(self._backend, words, self.name)
        else:
            backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
            backend.add_tokens([tokenizers.AddedToken(word, single_word=True, normalized=True) for word in words])
        return self._like(backend, name, self.tokens_by_role)

    def with_special(self, tokens: Sequence[str]) -> "Tokenizer":
        """With an id for each of these special tokens."""
        if not (new := [token for token in tokens if self._backend.token_to_id(token) is None]):
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(new)
        return self._like(backend, self.name, self.tokens_by_role)

    def without_mask(self) -> "Tokenizer":
        """For a model that has no embedding for it."""
        description, roles = copy.deepcopy(self.description), dict(self.tokens_by_role)
        token = roles.pop("mask")
        description["added_tokens"] = [own for own in description["added_tokens"] if own["content"] != token]
        description["model"]["vocab"].pop(token, None)
        return self._like(tokenizers.Tokenizer.from_str(json.dumps(description)), self.name, roles)

    def _like(self, backend: tokenizers.Tokenizer, name: str, roles: Mapping[str, str]) -> "Tokenizer":
        return Tokenizer(backend, name, roles, self.pair_separators, self.has_type_ids).with_template(self.template)

    @property
    def tokens_by_role(self) -> dict[str, str]:
        """With bos and eos, unless they are only other names for cls and sep."""
        special = self.special
        ends = {"bos": special.bos, "eos": special.eos}.items()
        return self.special_tokens | {
            role: self.pieces[index]
            for role, index in ends
            if index is not None and index not in (special.cls, special.sep)
        }

    def extends(self, other: "Tokenizer") -> bool:
        """Whether this is the other, perhaps with words added."""

        def rules(tokenizer: Tokenizer) -> list[Any]:
            normalizer, pre_tokenizer, model = (tokenizer.description[part] for part in _RULES)
            return [normalizer, pre_tokenizer, model["merges"] if tokenizer.is_byte_level else model, tokenizer._layout]

        return rules(self) == rules(other) and self.pieces[: other.size] == other.pieces

    @property
    def _layout(self) -> list[Any]:
        """Empty for BERT's special tokens and pairs, whose stored fingerprints do not include it."""
        layout = [self.special_tokens, self.pair_separators]
        return [] if layout == [SPECIAL_TOKENS, 1] else layout

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever they were loaded from."""
        content = [[self.description[part] for part in _RULES], self.pieces, *self._layout]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.name} ({self.size:,} pieces, fingerprint {self.fingerprint[:8]})"

    def save(self, folder: Path, max_length: int | None = None, with_types: bool = True) -> None:
        """Write the files that Transformers' `AutoTokenizer` reads."""
        save(self, self._backend, folder, max_length, with_types and self.has_type_ids)


def _steps(pre_tokenizer: Any) -> list[Any]:
    is_sequence = isinstance(pre_tokenizer, tokenizers.pre_tokenizers.Sequence)
    return list(pre_tokenizer) if is_sequence else [pre_tokenizer] if pre_tokenizer else []


def wordpiece_backend(
    pieces: Sequence[str], normalizer: Any, pre_tokenizer: Any, unknown: str = SPECIAL_TOKENS["unk"]
) -> tokenizers.Tokenizer:
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=unknown))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend
