"""Draw one example at each of many places in a corpus: a sentence pair, or a single span."""

from typing import NamedTuple

import numpy as np

from jbert.config import MlmConfig
from jbert.data.corpus.store import Corpus
from jbert.data.hashing import below, chance, random_bits

MIN_EXAMPLE_LENGTH = 8  # every example is charged this much of its row, which bounds the examples and targets per row
IS_NEXT, IS_NOT_NEXT, NO_PAIR = 0, 1, -1  # a B that is not next is from another document, or came before A

_MIN_CUT_SPAN = 8  # fewer tokens from the start of a sentence say too little to be a B


class Cursor(NamedTuple):
    """Where in the corpus each row's next example starts."""

    document: np.ndarray
    sentence: np.ndarray
    token: np.ndarray  # the sentence's first, unless it is too long for a row and was entered midway


class Examples(NamedTuple):
    """Spans of the store's tokens. An `a_length` of 0 means no example, and a `b_length` of 0 no pair."""

    a_start: np.ndarray
    a_length: np.ndarray
    b_start: np.ndarray
    b_length: np.ndarray
    label: np.ndarray

    def lengths_with(self, separators: int) -> np.ndarray:
        """Return the examples' lengths with [CLS], the last [SEP], and this many separators between A and B."""
        return self.a_length + 2 * (self.a_length > 0) + self.b_length + separators * (self.b_length > 0)


def draw_examples(
    corpus: Corpus,
    config: MlmConfig,
    cursor: Cursor,
    room: np.ndarray,
    seq_len: int,
    separators: int,
    keys: np.ndarray,
) -> tuple[Examples, np.ndarray]:
    """Return an example of at most `room` positions from each cursor, and the sentence that follows it.

    It takes whole sentences until the room is full or the document ends, and cuts only the last to fit.
    """
    starts = corpus.sentences
    short_bits, length_bits, split_bits, label_bits, other_bits = random_bits(keys, np.arange(5)[:, None])
    with_pairs = config.sop or (config.nsp and corpus.document_count > 1)
    capacity = room - 2 - separators * (with_pairs or config.split_rate > 0)
    is_short = chance(short_bits, config.short_rate)
    aim = np.where(is_short, np.minimum(2 + below(length_bits, seq_len - 4), capacity), capacity)

    end = np.searchsorted(starts, cursor.token + aim)
    if with_pairs:  # even a short example takes a second sentence if one fits
        end = np.where(starts[cursor.sentence + 1] < cursor.token + capacity, np.maximum(end, cursor.sentence + 2), end)
    end = np.minimum(end, corpus.documents[cursor.document + 1])
    stop = np.minimum(starts[end], cursor.token + capacity)
    is_cut = stop < starts[end]
    if config.sop:
        pairs, pair_end = _consecutive_spans(corpus, cursor, aim, capacity, split_bits, label_bits)
        single = Examples(cursor.token, stop - cursor.token, stop, np.zeros_like(stop), pairs.label)
        is_pair = pairs.label != NO_PAIR
        return Examples(*np.where(is_pair, pairs, single)), np.where(is_pair, pair_end, end)

    if config.split_rate:
        middle = _near_middle(corpus, cursor, aim, end, split_bits)
        b_start = np.where(chance(label_bits, config.split_rate), np.minimum(starts[middle], stop), stop)
        return Examples(cursor.token, b_start - cursor.token, b_start, stop - b_start, np.full_like(end, NO_PAIR)), end

    last_split = end - 1 - (is_cut & (stop - starts[end - 1] < _MIN_CUT_SPAN))
    is_pair = (last_split > cursor.sentence) & with_pairs
    split = cursor.sentence + 1 + below(split_bits, last_split - cursor.sentence)
    b_start = np.where(is_pair, starts[split], stop)
    a_length, b_length = b_start - cursor.token, stop - b_start

    is_random = is_pair & chance(label_bits, 0.5)
    if with_pairs:
        b_room = np.where(is_pair, capacity - a_length, 1)
        other_start, other_length = _span_elsewhere(corpus, cursor.document, is_cut, end - split, b_room, other_bits)
        b_start, b_length = np.where(is_random, other_start, b_start), np.where(is_random, other_length, b_length)
    label = np.where(is_pair, np.where(is_random, IS_NOT_NEXT, IS_NEXT), NO_PAIR)
    return Examples(cursor.token, a_length, b_start, b_length, label), end


def _near_middle(corpus: Corpus, cursor: Cursor, aim: np.ndarray, end: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Return the first sentence of ELECTRA's B. The one that crosses half the aim goes to A or B by chance."""
    crossing = np.searchsorted(corpus.sentences, cursor.token + aim // 2) - 1
    return np.clip(crossing + chance(bits, 0.5), cursor.sentence + 1, end)


def _consecutive_spans(
    corpus: Corpus,
    cursor: Cursor,
    aim: np.ndarray,
    capacity: np.ndarray,
    split_bits: np.ndarray,
    label_bits: np.ndarray,
) -> tuple[Examples, np.ndarray]:
    """Return two spans, swapped half of the time, and the sentence after them; NO_PAIR where two do not fit.

    The sentence that crosses the aim is left out: cut, it would give the later span away, and whole it is often long.
    """
    starts = corpus.sentences
    within_aim, within_room = np.searchsorted(starts, cursor.token + np.stack([aim, capacity]), "right") - 1
    end = np.minimum(np.maximum(within_aim, cursor.sentence + 2), within_room)
    end = np.minimum(end, corpus.documents[cursor.document + 1])
    is_pair = (end - cursor.sentence > 1) & (cursor.token == starts[cursor.sentence])
    middle = starts[cursor.sentence + 1 + below(split_bits, end - cursor.sentence - 1)]
    earlier, later = (cursor.token, middle - cursor.token), (middle, starts[end] - middle)
    is_swapped = chance(label_bits, 0.5)
    a_start, a_length, b_start, b_length = np.where(is_swapped, (*later, *earlier), (*earlier, *later))
    label = np.where(is_pair, np.where(is_swapped, IS_NOT_NEXT, IS_NEXT), NO_PAIR)
    return Examples(a_start, a_length, b_start, b_length, label), end


def _span_elsewhere(
    corpus: Corpus, document: np.ndarray, is_cut: np.ndarray, sentences: np.ndarray, room: np.ndarray, bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a span from another document, shaped like the true B so that only its content gives the label away.

    If the true B was cut to fill the room, so is this one. Otherwise it has as many whole sentences.
    """
    starts, documents = corpus.sentences, corpus.documents
    true_first, true_count = documents[document], documents[document + 1] - documents[document]
    first = documents[0] + below(bits, corpus.sentence_count - true_count)
    first += true_count * (first >= true_first)
    other = np.searchsorted(documents, first, "right") - 1
    other_first, other_end = documents[other], documents[other + 1]

    latest = np.where(is_cut, np.searchsorted(starts, starts[other_end] - room, "right") - 1, other_end - sentences)
    first = np.maximum(np.minimum(first, latest), other_first)
    end = np.where(is_cut, other_end, np.minimum(first + sentences, other_end))
    return starts[first], np.minimum(starts[end] - starts[first], room)
