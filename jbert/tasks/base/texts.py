"""How a fine-tuning task turns texts into token sequences, and warns of those that it had to cut."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jbert.data.rows.sequences import TokenSequence, cut_warning, join
from jbert.errors import UserError
from jbert.tasks.base.task import Setup
from jbert.tasks.base.tuning import TuningTask
from jbert.tokenizer.vocabulary import cut_to_fit

log = logging.getLogger(__name__)


class TextTask(TuningTask):
    """A task that tokenizes its examples itself, for training and for prediction alike."""

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        self.seq_len = setup.seq_len
        self._notes: Counter[str] = Counter()
        self._cut = self._joined = 0

    def ids_to_cut(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts for `joined`. Of a very long text, only as much is tokenized as could be kept."""
        return self.tokenizer.first_ids_of(texts, self.seq_len)

    def joined(self, first: list[int], second: list[int] | None) -> TokenSequence:
        """Return the ids of a text or a pair as one sequence with its special tokens, cut to fit."""
        kept = cut_to_fit(first, second, self.tokenizer.frame.room(self.seq_len, second is not None))
        self._joined += 1
        self._cut += kept != (first, second)
        tokens = join(self.tokenizer, *kept)
        pools_last = self.setup.architecture.pooling == "last"
        return tokens._replace(at=tokens.at + len(tokens.ids) - 1) if pools_last else tokens

    def note(self, what: str, count: int) -> None:
        """Count inputs that deserve a warning, which `log_notes` later gives once for all of them."""
        self._notes[what] += count

    def log_notes(self) -> None:
        for what, count in (+self._notes).items():
            log.warning(f"{count:,} {what}.")
        if self._cut:
            log.warning(cut_warning(self._cut, self._joined, self.seq_len, self.setup.architecture.max_positions))
        self._notes.clear()
        self._cut = self._joined = 0

    def _sequences_of(self, examples: Sequence[Any]) -> list[TokenSequence]:
        """Return a sequence for each example, which is a text or a pair."""
        self._note_pairs(examples)
        firsts = self.ids_to_cut([example.text for example in examples])
        seconds = iter(self.ids_to_cut([example.pair for example in examples if example.pair is not None]))
        return [
            self.joined(first, None if example.pair is None else next(seconds))
            for example, first in zip(examples, firsts, strict=True)
        ]

    def _note_pairs(self, examples: Sequence[Any]) -> None:
        if self.setup.inputs is None:
            return
        pairs, takes_pairs = sum(example.pair is not None for example in examples), self.setup.inputs.get("pairs")
        if takes_pairs:
            self.note("input(s) are one text, and the model was trained on pairs", len(examples) - pairs)
        elif takes_pairs is False:
            self.note("input(s) are pairs, and the model was trained on single texts", pairs)
        else:
            self.note("input(s) are read as pairs. The model does not say whether it was trained on pairs", pairs)


def text_and_pair(value: Any, place: str) -> tuple[str, str | None]:
    match value:
        case (str(text), str(pair)) | {"text": str(text), "pair": str(pair)}:
            return text, pair
        case str(text) | {"text": str(text)}:
            return text, None
    raise wrong_input(value, place, "a text, or a tuple of two")


def wrong_input(value: Any, place: str, expected: str) -> UserError:
    return UserError(f"{place} is {repr(value)[:60]}, and this model takes {expected}. Pass that, or a list of them.")
