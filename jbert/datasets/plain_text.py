"""Plain text as a source of pairs. It goes through a token store, as in pre-training."""

import dataclasses
import logging

import numpy as np

from jbert.config import Config
from jbert.data.corpus.corpora import Corpora, find_inputs, open_corpora
from jbert.data.corpus.store import Corpus
from jbert.data.retrieval.matches import Match, Matches
from jbert.data.rows.crops import SHORTEST_PASSAGE, Crops
from jbert.datasets.corpus import check_corpora
from jbert.errors import UserError
from jbert.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HELD_OUT_CROPS = 1000


class PlainText:
    """A run's corpora, and their crops."""

    def __init__(self, config: Config, held_out: dict[str, Matches]) -> None:
        """Without `held_out` pairs, those too are cropped."""
        if config.data.label_field:
            raise UserError(
                f"{config.data.train[0]} holds plain text, which has no scores. "
                "Unset data.label_field, or name a data.pair_field."
            )
        log.warning(
            f"{config.data.train[0]} holds no pairs, so they are cropped from its text. "
            "To train on two of a table's columns, name them as data.text_field and data.pair_field."
        )
        data = dataclasses.replace(config.data, eval=()) if held_out else config.data
        self._config = dataclasses.replace(config, data=data)
        self._held_out, self._inputs = held_out, find_inputs(self._config)
        self._corpora: Corpora | None = None

    def check(self, tokenizer: Tokenizer | None) -> None:
        check_corpora(self._config, self._inputs, tokenizer)

    def corpora(self, tokenizer: Tokenizer) -> Corpora:
        self._corpora = self._corpora or open_corpora(self._config, self._inputs, tokenizer)
        return self._corpora

    def crops(self, tokenizer: Tokenizer) -> list[Crops]:
        """Of each corpus."""
        length, seed = self._config.train.seq_len, self._config.seed
        return [
            _with_passages(part.name, Crops(part.corpus, tokenizer, length, (seed, number)))
            for number, part in enumerate(self.corpora(tokenizer).train)
            if isinstance(part.corpus, Corpus)  # as each is in fine-tuning
        ]

    def held_out(self, tokenizer: Tokenizer) -> dict[str, Matches]:
        """The run's seed plays no part, so that runs can be compared."""
        if self._held_out:
            return self._held_out
        sets = {}
        for name, part in self.corpora(tokenizer).held_out.items():
            crops = Crops(part.corpus, tokenizer, self._config.train.seq_len, (0,))
            sets[name] = as_texts(_with_passages(f"What is held out of {name}", crops), tokenizer, _HELD_OUT_CROPS)
        return sets


def as_texts(crops: Crops, tokenizer: Tokenizer, most: int) -> Matches:
    """One pair from each passage, or from so many at random."""
    pairs = crops.pairs(np.arange(min(crops.count, most)))
    return Matches([Match("a crop", tokenizer.text_of(a.tolist()), tokenizer.text_of(b.tolist())) for _, a, b in pairs])


def _with_passages(name: str, crops: Crops) -> Crops:
    if not crops.count:
        raise UserError(f"{name} has no document of {SHORTEST_PASSAGE} tokens to crop. Pass longer ones, or pairs.")
    return crops
