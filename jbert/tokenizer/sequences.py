"""WordPiece for DNA, proteins and the like, where a letter says too little about the next for likelihood to merge them.

It starts from the pieces that merging by frequency gives. Longest-match encoding takes fewer tokens the further each
one reaches. So each round encodes the text, tries longer forms of the pieces that it used, and keeps the pieces that
add the most letters to their longest prefix.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import tokenizers

from jbert.tokenizer.markers import CONTINUATION

_LETTERS_PER_PIECE, _LEAST_LETTERS = 200, 200_000  # a sample of this size is enough
_ROUNDS, _TURNOVER = 12, 0.15
_BY_CHANCE = 2  # any two neighbours may meet this often, which says nothing about other text


def learn_sequence_pieces(words: Mapping[str, int], alphabet: Sequence[str], size: int) -> list[str]:
    """Return the alphabet and longer pieces, `size` in all if the words allow."""
    known, room = set(alphabet), size - len(alphabet)
    spelt = [word for word in words if known.issuperset(word)]
    stride = sum(map(len, spelt)) // max(_LETTERS_PER_PIECE * size, _LEAST_LETTERS) + 1
    sample = {word: words[word] for word in spelt[::stride]}
    pieces, tried = _merged_by_frequency(sample, alphabet, size), []
    for _ in range(_ROUNDS):
        tokens, worth, candidates = _letters_gained(sample, alphabet, pieces)
        tried.append((tokens, pieces))
        worth |= dict(candidates.most_common(int(_TURNOVER * room) + 1))
        pieces = sorted(worth, key=lambda piece: (-worth[piece], piece))[:room]
    return [*alphabet, *min(tried)[1]]


def _merged_by_frequency(words: Mapping[str, int], alphabet: Sequence[str], size: int) -> list[str]:
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    # Ties go by id, so this trainer is deterministic only if the alphabet's ids are fixed, as special tokens' are.
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size, min_frequency=2, special_tokens=list(alphabet), show_progress=False
    )
    backend.train_from_iterator(Counter(words).elements(), trainer)
    return [str(backend.id_to_token(index)) for index in range(len(alphabet), backend.get_vocab_size())]


def _letters_gained(
    words: Mapping[str, int], alphabet: Sequence[str], pieces: Sequence[str]
) -> tuple[int, dict[str, int], Counter[str]]:
    """Return the number of tokens, how many letters each piece adds to their reach, and how many a new one would."""
    known, uses, longer = {*alphabet, *pieces}, Counter[str](), Counter[tuple[str, str]]()
    prefixes = {piece[:end] for piece in known for end in range(1, len(piece) + 1)}
    for word, count in words.items():
        tokens = list(_longest_matches(word, known, prefixes))
        for token, following in itertools.zip_longest(tokens, tokens[1:], fillvalue=""):
            uses[token] += count
            if letters := following.removeprefix(CONTINUATION):
                longer[token, letters[0]] += count
                longer[token, letters] += count * (len(letters) > 1)

    def beyond_prefix(piece: str) -> int:
        return next(cut for cut in itertools.count(1) if piece[:-cut] in known)

    gains = Counter(
        {token + letters: (count - _BY_CHANCE) * len(letters) for (token, letters), count in longer.items()}
    )
    return uses.total(), {piece: uses[piece] * beyond_prefix(piece) for piece in pieces}, +gains


def _longest_matches(word: str, known: Collection[str], prefixes: Collection[str]) -> Iterator[str]:
    """Yield a word's tokens. This reads from the left, which on long words is far quicker than the library's way."""
    start = 0
    while start < len(word):
        piece = CONTINUATION if start else ""
        for end in range(start + 1, len(word) + 1):
            if (piece := piece + word[end - 1]) not in prefixes:
                break
            if piece in known:
                match = piece, end
        token, start = match
        yield token
