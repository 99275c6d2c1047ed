"""Token classification: each word gets a tag, which is predicted at its first token."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jbert.data.labelled.labels import Probabilities, labels_seen, require_distinct, softmax
from jbert.data.labelled.tags import TagExample, read_tags, split_words
from jbert.data.rows.sequences import SequenceGroup, TokenSequence, join, show_tokens, windows
from jbert.models.heads import Head
from jbert.scoring import classes, tags
from jbert.scoring.intervals import Resampled
from jbert.tasks.base.finetune import Breakdown, LabelsConfig, Prediction, Query
from jbert.tasks.base.labels import LabelTask
from jbert.tasks.base.texts import wrong_input


@dataclasses.dataclass(frozen=True)
class TagConfig(LabelsConfig):
    """The keys of `finetune` that tagging reads."""

    class_weights: tuple[str, ...] = ()
    window_step: int | None = None
    context: bool = False


class Tag(LabelTask[TagExample]):
    """Token classification, such as named entities or parts of speech."""

    name = "tag"
    config_type = TagConfig
    reads_pooling = False
    pipeline = "token-classification"
    read = staticmethod(read_tags)

    @staticmethod
    def example(value: Any, place: str) -> TagExample:
        match value:
            case str():
                return TagExample(place, -1, tuple(split_words(value)), None, written=value)
            case {"words": [*words]} | [*words] if all(isinstance(word, str) for word in words):
                return TagExample(place, -1, tuple(words), None)
        raise wrong_input(value, place, "a text, or a tuple of words")

    @staticmethod
    def complete_config(config: TagConfig, examples: Sequence[TagExample]) -> TagConfig:
        require_distinct(config.labels, fold=False)
        seen = {tag for example in examples for tag in example.tags or ()}
        if tags.uses_entities(seen):
            seen = {"O"} | {role + tag[1:] for tag in seen - {"O"} for role in "BI"}
        return dataclasses.replace(config, labels=config.labels or labels_seen(sorted(seen), fold=False))

    @classmethod
    def head(cls, config: TagConfig) -> Head:
        return Head(cls.name, len(config.labels), dropout=True)

    def metrics(self) -> tuple[str, ...]:
        return ("f1", "precision", "recall", "accuracy") if tags.uses_entities(self.config.labels) else ("accuracy",)

    def check(self, examples: Sequence[TagExample]) -> None:
        for example in examples:
            self._gold(example)

    def training_sequences(self, examples: Sequence[TagExample]) -> list[SequenceGroup]:
        groups: list[SequenceGroup] = []
        for passage, sequences in self._passages(examples):
            gold = np.array([index for example in passage for index in self._gold(example)], np.float32)
            targets = np.split(gold[:, None], np.cumsum([len(tokens.at) for tokens in sequences]))
            groups += [[tokens._replace(targets=target)] for tokens, target in zip(sequences, targets, strict=False)]
        return groups

    def show(self, group: SequenceGroup) -> str:
        tokens, names = group[0], self.config.labels
        marks = {int(at): f"/{names[int(tag)]}" for at, tag in zip(tokens.at, tokens.targets[:, 0], strict=True)}
        return show_tokens(self.tokenizer, tokens.ids, marks)

    def label_indices(self, group: SequenceGroup) -> list[int]:
        return group[0].targets[:, 0].astype(int).tolist()

    def queries(self, examples: Sequence[TagExample]) -> list[Query]:
        """Return a query for each sentence. The sentences of a passage share their sequences, which are run once."""
        queries: list[Query] = []
        for passage, sequences in self._passages(examples):
            bounds = np.cumsum([0, *(len(example.words) for example in passage)])
            queries += [
                (sequences, functools.partial(self._probabilities, slice(*words)))
                for words in itertools.pairwise(bounds)
            ]
        return queries

    def _probabilities(self, words: slice, logits: list[np.ndarray]) -> Any:
        nothing = np.zeros((0, len(self.config.labels)))
        return Probabilities(self.labels, softmax(np.concatenate([nothing, *logits])[words]))

    def predict(self, example: TagExample, probabilities: np.ndarray) -> Prediction:
        predicted = [self.config.labels[index] for index in probabilities.argmax(axis=-1)]
        prediction = {
            "words": list(example.words),
            "tags": predicted,
            "probabilities": probabilities.max(axis=-1).tolist(),
        }
        if not tags.uses_entities(self.config.labels):
            return prediction
        text, offsets = example.text_and_offsets()
        entities = [
            {"type": kind, "text": " ".join(example.words[start:end]), "start": start, "end": end}
            | {"char_start": offsets[start][0], "char_end": offsets[end - 1][1]}
            for kind, start, end in tags.entities(predicted)
        ]
        return prediction | {"entities": entities, "text": text}

    def score(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        return dict.fromkeys(self.metrics(), 0.0) | tags.tag_scores(*self._tag_lists(examples, predictions))

    def resampled_scores(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> Resampled:
        return tags.resampled_tag_scores(*self._tag_lists(examples, predictions))

    def breakdown(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> Breakdown:
        names, sides = self.config.labels, self._tag_lists(examples, predictions)
        gold, predicted = ([self.labels.index(tag, "") for tag in itertools.chain(*side)] for side in sides)
        return Breakdown(tags.tag_rows(*sides), (names, classes.confusion(gold, predicted, len(names))))

    def _tag_lists(
        self, examples: Sequence[TagExample], predictions: Sequence[Prediction]
    ) -> tuple[tags.Sentences, tags.Sentences]:
        gold = [[self.config.labels[index] for index in self._gold(example)] for example in examples]
        return gold, [prediction["tags"] for prediction in predictions]

    def _gold(self, example: TagExample) -> list[int]:
        gold = tags.to_iob2(example.tags or ()) if self._is_iob2 else example.tags or ()
        return [self.labels.index(tag, example.place) for tag in gold]

    @functools.cached_property
    def _is_iob2(self) -> bool:
        names = self.config.labels
        return tags.uses_entities(names) and all(name[0].upper() in "IOB" for name in names)

    def _passages(self, examples: Sequence[TagExample]) -> Iterator[tuple[list[TagExample], list[TokenSequence]]]:
        """Yield the sentences that are read together, with sequences that predict each of their words exactly once."""
        words = list(dict.fromkeys(word for example in examples for word in example.words))
        # A word of invisible characters has no tokens, and still needs a tag.
        spellings = self.tokenizer.ids_of_words(words)
        pieces = {word: ids or [self.tokenizer.unk_id] for word, ids in zip(words, spellings, strict=True)}
        room = self.tokenizer.frame.room(self.seq_len)
        passage: list[TagExample] = []
        size = 0
        for example in examples:
            length = sum(len(pieces[word]) for word in example.words)
            same_document = self.config.context and passage and 0 <= passage[-1].document == example.document
            if passage and not (same_document and size + length <= room):
                yield passage, self._sequences(pieces, passage)
                passage, size = [], 0
            passage.append(example)
            size += length
        if passage:
            yield passage, self._sequences(pieces, passage)

    def _sequences(self, pieces: Mapping[str, list[int]], passage: list[TagExample]) -> list[TokenSequence]:
        words = [pieces[word] for example in passage for word in example.words]
        ids, room = list(itertools.chain(*words)), self.tokenizer.frame.room(self.seq_len)
        firsts = np.cumsum([0, *map(len, words)])[:-1]
        sequences = [
            join(self.tokenizer, ids[start:stop])._replace(
                at=firsts[(core.start <= firsts) & (firsts < core.stop)] - start + len(self.tokenizer.frame.before)
            )
            for start, stop, core in windows(len(ids), room, self.config.window_step or room // 2)
        ]
        return [tokens for tokens in sequences if len(tokens.at)]
