"""A tag for each word, predicted at the word's first token."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jbert.data.labelled.labels import Labels, Probabilities, labels_seen, read_label_names, require_distinct, softmax
from jbert.data.labelled.tags import TagExample, read_tags, split_words
from jbert.data.rows.preview import show_tokens
from jbert.data.rows.sequences import SequenceGroup, TokenSequence, join, windows
from jbert.models.heads import Head
from jbert.scoring import classes, tags
from jbert.scoring.intervals import Resampled
from jbert.tasks.base.class_weights import BALANCED, balanced, by_class, parse_weights
from jbert.tasks.base.finetune import Breakdown, FinetuneTask, LabelsConfig, Prediction, Query, wrong_input
from jbert.types import Batch


@dataclasses.dataclass(frozen=True)
class TagConfig(LabelsConfig):
    """The keys of `finetune` that tagging reads."""

    class_weights: tuple[str, ...] = ()
    window_step: int | None = None
    context: bool = False


class Tag(FinetuneTask[TagExample]):
    """Token classification, such as named entities or parts of speech."""

    name = "tag"
    config_type = TagConfig
    reads_pooling = False
    pipeline = "token-classification"
    read = staticmethod(read_tags)

    @staticmethod
    def example(given: Any, place: str) -> TagExample:
        match given:
            case str():
                return TagExample(place, -1, tuple(split_words(given)), None, written=given)
            case {"words": [*words]} | [*words] if all(isinstance(word, str) for word in words):
                return TagExample(place, -1, tuple(words), None)
        raise wrong_input(given, place, "a text, or a tuple of words")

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

    @staticmethod
    def read_settings(settings: Mapping[str, Any], outputs: int | None) -> dict[str, Any]:
        return {"labels": read_label_names(settings, outputs)}

    def write_settings(self) -> dict[str, Any]:
        return self.labels.settings()

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.config.labels)

    def describe(self) -> str:
        return f"{super().describe()}; {self.labels.describe(self.config.class_weights)}"

    def metrics(self) -> tuple[str, ...]:
        return ("f1", "precision", "recall", "accuracy") if tags.uses_entities(self.config.labels) else ("accuracy",)

    def check(self, examples: Sequence[TagExample]) -> None:
        for example in examples:
            self._truth(example)

    def training_sequences(self, examples: Sequence[TagExample]) -> list[SequenceGroup]:
        groups: list[SequenceGroup] = []
        for passage, sequences in self._passages(examples):
            truth = np.array([index for example in passage for index in self._truth(example)], np.float32)
            targets = np.split(truth[:, None], np.cumsum([len(tokens.at) for tokens in sequences]))
            groups += [[tokens._replace(targets=own)] for tokens, own in zip(sequences, targets, strict=False)]
        return groups

    def show(self, group: SequenceGroup) -> str:
        tokens, names = group[0], self.config.labels
        marks = {int(at): f"/{names[int(tag)]}" for at, tag in zip(tokens.at, tokens.targets[:, 0], strict=True)}
        return show_tokens(self.tokenizer, tokens.ids, marks)

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str:
        return self.labels.counts(np.concatenate([group[0].targets[:, 0] for group in groups]).tolist())

    def balanced_config(self, groups: Sequence[SequenceGroup]) -> Any:
        if self.config.class_weights != BALANCED:
            parse_weights(self.config.class_weights, self.labels)
            return self.config
        names, indices = self.config.labels, np.concatenate([group[0].targets[:, 0] for group in groups]).astype(int)
        counts = np.bincount(indices, minlength=len(names))
        entries = balanced(names, len(indices) / np.count_nonzero(counts), counts)
        return dataclasses.replace(self.config, class_weights=entries)

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        if self.config.class_weights:
            batch = by_class(batch, self.name, parse_weights(self.config.class_weights, self.labels))
        return super().prepare(batch, key)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets[:, 0].astype(int))

    def queries(self, examples: Sequence[TagExample]) -> list[Query]:
        """Sentences of one passage ask for the same sequences, which are run once."""
        queries: list[Query] = []
        for passage, sequences in self._passages(examples):
            bounds = np.cumsum([0, *(len(example.words) for example in passage)])
            queries += [
                (sequences, functools.partial(self._probabilities, slice(*own))) for own in itertools.pairwise(bounds)
            ]
        return queries

    def _probabilities(self, own_words: slice, logits: list[np.ndarray]) -> Any:
        nothing = np.zeros((0, len(self.config.labels)))
        return Probabilities(self.labels, softmax(np.concatenate([nothing, *logits])[own_words]))

    def mean(self, outputs: Sequence[Any]) -> np.ndarray:
        return self.labels.mean(outputs)

    def predict(self, example: TagExample, probabilities: np.ndarray) -> Prediction:
        found = [self.config.labels[index] for index in probabilities.argmax(axis=-1)]
        prediction = {"words": list(example.words), "tags": found, "probabilities": probabilities.max(axis=-1).tolist()}
        if not tags.uses_entities(self.config.labels):
            return prediction
        text, offsets = example.text_and_offsets()
        entities = [
            {"type": kind, "text": " ".join(example.words[start:end]), "start": start, "end": end}
            | {"char_start": offsets[start][0], "char_end": offsets[end - 1][1]}
            for kind, start, end in tags.entities(found)
        ]
        return prediction | {"entities": entities, "text": text}

    def score(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        return dict.fromkeys(self.metrics(), 0.0) | tags.tag_scores(*self._sides(examples, predictions))

    def resampled_scores(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> Resampled:
        return tags.resampled_tag_scores(*self._sides(examples, predictions))

    def breakdown(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> Breakdown:
        names, sides = self.config.labels, self._sides(examples, predictions)
        truth, found = ([self.labels.index(tag, "") for tag in itertools.chain(*side)] for side in sides)
        return Breakdown(tags.tag_rows(*sides), (names, classes.confusion(truth, found, len(names))))

    def _sides(
        self, examples: Sequence[TagExample], predictions: Sequence[Prediction]
    ) -> tuple[tags.Sentences, tags.Sentences]:
        truth = [[self.config.labels[index] for index in self._truth(example)] for example in examples]
        return truth, [own["tags"] for own in predictions]

    def _truth(self, example: TagExample) -> list[int]:
        given = example.tags or ()
        if self._is_iob2:
            given = tags.to_iob2(given)
        return [self.labels.index(tag, example.place) for tag in given]

    @functools.cached_property
    def _is_iob2(self) -> bool:
        return tags.uses_entities(self.config.labels) and {label[0].upper() for label in self.config.labels} <= set(
            "IOB"
        )

    def _passages(self, examples: Sequence[TagExample]) -> Iterator[tuple[list[TagExample], list[TokenSequence]]]:
        """Sentences that are read together, and the sequences in which each of their words is answered for once."""
        words = list(dict.fromkeys(word for example in examples for word in example.words))
        # A word of invisible characters has no tokens, and still needs a tag.
        spellings = self.tokenizer.ids_of_words(words)
        pieces = {word: ids or [self.tokenizer.unk_id] for word, ids in zip(words, spellings, strict=True)}
        room = self.tokenizer.frame.room(self.seq_len)
        passage: list[TagExample] = []
        size = 0
        for example in examples:
            own = sum(len(pieces[word]) for word in example.words)
            goes_on = self.config.context and passage and 0 <= passage[-1].document == example.document
            if passage and not (goes_on and size + own <= room):
                yield passage, self._sequences([pieces[word] for each in passage for word in each.words])
                passage, size = [], 0
            passage.append(example)
            size += own
        if passage:
            yield passage, self._sequences([pieces[word] for each in passage for word in each.words])

    def _sequences(self, words: list[list[int]]) -> list[TokenSequence]:
        ids, room = list(itertools.chain(*words)), self.tokenizer.frame.room(self.seq_len)
        firsts = np.cumsum([0, *map(len, words)])[:-1]
        sequences = [
            join(self.tokenizer, ids[start:stop])._replace(
                at=firsts[(own.start <= firsts) & (firsts < own.stop)] - start + len(self.tokenizer.frame.before)
            )
            for start, stop, own in windows(len(ids), room, self.config.window_step or room // 2)
        ]
        return [tokens for tokens in sequences if len(tokens.at)]
