"""Encode a corpus quickly, with any special token in it taken as ordinary text."""

import itertools

import numpy as np
import regex
import tokenizers

from jbert.tokenizer.vocabulary import Vocabulary, pre_tokenizer_steps

_SPLITTERS_AT_SPACES = [{"BertPreTokenizer"}, {"Split", "BertPreTokenizer"}, {"WhitespaceSplit", "Metaspace", "Split"}]
_REMEMBERED_WORDS = 400_000  # about 60 MB


class CorpusEncoder:
    """Encodes each distinct word only once where the rules allow it, which is several times faster."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._is_word_by_word = vocabulary, _stops_at_spaces(vocabulary)
        self._ids_by_word: dict[str, bytes] = {}
        self._backend = backend = tokenizers.Tokenizer.from_str(vocabulary.backend.to_str())
        backend.encode_special_tokens = True
        if vocabulary.is_unigram:
            # The model would match a special token as a piece like any other, unless its last character is parted off.
            ends = (f"(?<={regex.escape(t[:-1])}){regex.escape(t[-1])}" for t in sorted(vocabulary.special_pieces()))
            parting = tokenizers.pre_tokenizers.Split(tokenizers.Regex("|".join(ends)), "merged_with_next")
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*pre_tokenizer_steps(backend), parting])

    def encode(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if not sentences or not self._is_word_by_word:
            return self._encode_texts(sentences)
        if len(self._ids_by_word) > _REMEMBERED_WORDS:
            self._ids_by_word = {}  # replaced and not cleared, as another thread may be reading it
        known, split_sentences = self._ids_by_word, [sentence.split(" ") for sentence in sentences]
        new = list(set().union(*split_sentences).difference(known))
        ids, sizes = self._encode_texts(new)
        content, ends = ids.tobytes(), (np.append(0, np.cumsum(sizes)) * ids.itemsize).tolist()
        known.update(zip(new, (content[start:stop] for start, stop in itertools.pairwise(ends)), strict=True))
        encoded = [b"".join(map(known.__getitem__, words)) for words in split_sentences]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded)) // ids.itemsize
        return np.frombuffer(bytearray().join(encoded), ids.dtype), lengths

    def _encode_texts(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = [self._vocabulary.within_size(encoding.ids) for encoding in encodings]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return np.fromiter(itertools.chain.from_iterable(ids), self._vocabulary.id_type, lengths.sum()), lengths


def _stops_at_spaces(vocabulary: Vocabulary) -> bool:
    """Return whether none of the rules, and no added word, reaches across a space."""

    def kinds(part: str) -> set[str]:
        rule = vocabulary.description[part] or {}
        return {step.get("type") for step in rule.get("normalizers") or rule.get("pretokenizers") or [rule]}

    return (
        kinds("normalizer") <= {"BertNormalizer", "NFC"}
        and kinds("pre_tokenizer") in _SPLITTERS_AT_SPACES
        and not any(" " in vocabulary.pieces[index] for index in vocabulary.added_word_ids)
    )
