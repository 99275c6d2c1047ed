"""Read queries with their matching documents: pairs, triplets, scored pairs, or sentences labelled for entailment."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jbert.config import FieldConfig
from jbert.data.checks.labels import bit_of, is_numeral, read_numbers
from jbert.data.labelled.columns import TEXT, Columns
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import BadRecordError, Row, label_of, texts_of, written
from jbert.data.readers.fields import key, prose_fields
from jbert.data.readers.reading import option
from jbert.data.retrieval.documents import is_plain
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

log = logging.getLogger(__name__)

_ASKING = "query question"
_FIRST = (f"{_ASKING} anchor", "premise sentence1 sentencea text1 texta question1 1string")
_SECOND = (
    "positive positives pos positivepassage",
    "hypothesis sentence2 sentenceb text2 textb question2 2string textpair pair",
    "document doc passage context answer sentence text",
)
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(passages?|documents?|docs?|texts?)?\d*")
_SCORE = (
    "score similarity similarityscore relatedness relatednessscore relevance relevant",
    "label labels goldlabel isduplicate quality entailmentjudgment",
)
_ENTAILED, _CONTRADICTED, _UNDECIDED = "entailment", ("contradiction", "not_entailment"), ("neutral", "-", "-1")
_FEW_VALUES = 5


class Match(NamedTuple):
    """A query, a document for it, and documents that are not."""

    place: str
    text: str
    pair: str
    negatives: tuple[str, ...] = ()
    score: float = 1.0


class Matches(NamedTuple):
    """A set of examples. Unless they are scored, every one's two texts match."""

    examples: list[Match]
    is_scored: bool = False
    has_queries: bool = True  # False if a scored pair's two texts are of one kind
    corpus: Sequence[str] = ()  # further documents, for distractors and for mining
    columns: str = ""  # which columns were read, for the summary

    @property
    def documents(self) -> list[str]:
        texts = (text for example in self.examples for text in (example.pair, *example.negatives))
        return list(dict.fromkeys([*texts, *self.corpus]))


class _Layout(NamedTuple):
    first: str
    second: str
    negatives: list[str]
    score: str | None


def holds_pairs(files: Sequence[SourceFile], config: FieldConfig) -> bool:
    """Return True if the files hold text pairs, and False if they hold plain text or one column of text."""

    def check(source: Source) -> list[bool]:
        if is_plain(source) and not config.pair_field:
            return [False]
        return [_text_columns(source.table()[0]) is not None]

    return next(Examples(files, config, True, None, check), False)


def read_matches(files: Sequence[SourceFile], config: FieldConfig) -> Matches:
    rows = list(Examples(files, config, True, None, _read))
    if not rows:
        raise UserError(f"{files[0].path} has no examples. Pass a table with two texts in each row.")
    examples, labels, layouts = (list(column) for column in zip(*rows, strict=True))
    layout = layouts[0]
    if other := next((example for example, label, _ in rows if bool(label) != bool(labels[0])), None):
        raise UserError(f"Of {examples[0].place} and {other.place}, only one has a score. Pass files of one kind.")
    roles = layout._asdict() | {"negatives": ",".join(layout.negatives)}
    matches = Matches(examples, columns="; ".join(f"{role}={name}" for role, name in roles.items() if name))
    if not layout.score:
        return matches
    lowered = [label.lower() for label in labels]
    if set(lowered) <= {_ENTAILED, *_CONTRADICTED, *_UNDECIDED} and not all(map(is_numeral, labels)):
        return matches._replace(examples=_from_entailment(examples, lowered))
    if key(layout.first) == "premise" and key(layout.score) in _SCORE[1].split():
        raise UserError(
            f"{files[0].path} has premises with labels such as `{labels[0]}`, which do not say which are entailed. "
            "Write them as entailment, neutral and contradiction; or if they are scores, call the column `score`."
        )
    cells = [(example.place, _as_numeral(label)) for example, label, _ in rows]
    scores = read_numbers(cells, config.decimal, "score")
    if len(set(scores)) == 1:
        if scores[0] <= 0:
            raise UserError(f"Every pair in {files[0].path} has the score {labels[0]}. Pass some that match.")
        return matches
    scored = [example._replace(score=score) for example, score in zip(examples, scores, strict=True)]
    return matches._replace(examples=scored, is_scored=True, has_queries=key(layout.first) in _ASKING.split())


def _as_numeral(label: str) -> str:
    bit = None if is_numeral(label) else bit_of(label)
    return label if bit is None else str(int(bit))


def _from_entailment(examples: Sequence[Match], labels: Sequence[str]) -> list[Match]:
    """Match each premise with what it entails, and take what contradicts it as its negatives."""
    contradictions: dict[str, list[str]] = {}
    for example, label in zip(examples, labels, strict=True):
        if label in _CONTRADICTED:
            contradictions.setdefault(example.text, []).append(example.pair)
    entailed = [example for example, label in zip(examples, labels, strict=True) if label == _ENTAILED]
    if not entailed:
        raise UserError(f"From {examples[0].place} on, no pair is labelled `{_ENTAILED}`. Pass some that are.")
    log.info(
        f"Of {len(examples):,} pairs, the {len(entailed):,} entailed ones match. Contradictions are their negatives."
    )
    return [example._replace(negatives=tuple(contradictions.get(example.text, ()))) for example in entailed]


def _read(source: Source) -> Iterator[tuple[Match, str, _Layout]]:
    columns, records = (None, iter(())) if is_plain(source) else source.table()
    if not columns or not (texts := _text_columns(columns)):
        raise UserError(
            f"{source.file.path} has no pairs of texts. Pass a BEIR folder, or a table with two columns of text; "
            f"{option('text_field', 'NAME')} and pair_field name them."
        )
    layout = _layout(columns, *texts)

    def read_row(place: str, row: Row) -> list[tuple[Match, str, _Layout]]:
        query, positives = (written(row.get(layout.first)) or "").strip(), texts_of(row.get(layout.second))
        if not query or not positives:
            raise BadRecordError(f"`{layout.second if query else layout.first}` is empty")
        negatives = tuple(text for name in layout.negatives for text in texts_of(row.get(name)))
        label = label_of(row.get(layout.score)) if layout.score else ""
        return [(Match(place, query, positive, negatives), label, layout) for positive in positives]

    for matches in source.convert(records, read_row):
        yield from matches


def _text_columns(columns: Columns) -> tuple[str, str] | None:
    config, prose = columns.reading.config, prose_fields(columns.sample, columns.names)
    if pair_field := getattr(config, "pair_field", None):
        second = columns.named(pair_field, "pair_field")
        return columns.require("query", "text_field", (*_FIRST, *TEXT), [second]), second
    if config.text_field:
        return None
    first = columns.find("text_field", _FIRST)
    if not first and columns.called("pair textpair"):
        first = columns.find("text_field", TEXT)
    if first:
        return first, columns.require("document", "pair_field", _SECOND, [first])
    if len(prose) < 2 or columns.called(*TEXT):
        return None
    if columns.has_header:
        raise columns.refusal("has several columns of text. For pairs it needs text_field and pair_field", "text_field")
    return prose[0], prose[1]


def _layout(columns: Columns, first: str, second: str) -> _Layout:
    columns.as_inputs(text_field=first, pair_field=second)  # which refuses one column in both roles
    others = [name for name in columns.names if name not in (first, second)]
    prose, label = prose_fields(columns.sample, others), columns.find("label_field", _SCORE, [first, second])
    negatives = [name for name in others if _NEGATIVE.fullmatch(key(name))]
    if not columns.has_header:
        negatives = [name for name in prose if columns.names.index(name) > columns.names.index(second)]
        rest = [name for name in others if name not in prose]
        if not label and rest == columns.names[-1:]:
            label = rest[0]
        elif not label and rest:
            columns.reading.notice(f"`{rest[0]}` is not read. If it holds scores, name it as label_field")
    if negatives and label:
        if getattr(columns.reading.config, "label_field", None):
            raise UserError(f"{columns.reading.path} has negatives, so its pairs cannot be scored. Unset label_field.")
        columns.reading.notice(f"`{label}` is not read, as the rows have negatives")
        label = None
    for name in others:
        values = {str(row.get(name)) for row in columns.sample}
        if label or name in negatives or not columns.has_header:
            continue
        if name in prose:
            columns.reading.notice(f"`{name}` is not read. If it holds negatives, call it `negative`")
        elif 1 < len(values) <= _FEW_VALUES or (name != columns.id and all(map(is_numeral, values))):
            columns.reading.notice(f"every row is taken as a match. If `{name}` says otherwise, name it as label_field")
    return _Layout(first, second, negatives, label)
