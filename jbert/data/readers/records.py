"""Find the text in records, whatever format they came from."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jbert.data.readers.plain import unwrap
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_SIZE, Reading, is_damaged, option
from jbert.data.readers.wiki import clean_article
from jbert.errors import UserError

Record = tuple[str, Any]  # where it is, as in "line 3", and its value

RECORDS_TO_INSPECT = 100
_WIKI_FIELDS = frozenset({"id", "url", "title", "text"})


class ClassId(int):
    """An integer label from a file that names its classes. One out of range, such as -1, has no name."""

    name: str | None


def with_class_names(value: Any, names: Sequence[str] | None) -> Any:
    if names and isinstance(value, list):
        return [with_class_names(entry, names) for entry in value]
    if names and isinstance(value, int):
        value = ClassId(value)
        value.name = names[value] if 0 <= value < len(names) else None
    return value


def named_field(names: Iterable[str], reading: Reading) -> str | None:
    """The field that the user named, or else the one called "text", in any case."""
    wanted = reading.config.text_field or "text"
    matches = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in matches else next(iter(matches), None)


def joined_fields(setting: str | None, names: Iterable[str]) -> list[str]:
    """The fields that a setting such as `title,body` names, if it names several and all are there."""
    known = {name.strip().casefold(): name for name in names}
    parts = [part.strip().casefold() for part in (setting or "").split(",")]
    if len(parts) < 2 or (setting or "").strip().casefold() in known or not known.keys() >= set(parts):
        return []
    return [known[part] for part in parts]


def choose_field(sample: Sequence[Mapping[str, Any]], reading: Reading) -> str:
    names = list(dict.fromkeys(name for record in sample for name in record))
    if (field := named_field(names, reading)) is not None:
        return field
    prose = prose_fields(sample, names)
    if len(prose) == 1 and not reading.config.text_field:
        reading.notice(f"no field is called `text`, so the only one that holds text, `{prose[0]}`, is used")
        return prose[0]
    raise UserError(
        f"{reading.path} has no column `{reading.config.text_field or 'text'}`. Its columns are: "
        f"{', '.join(name[:40] for name in names[:50])}. Name the one to train on with {option('text_field', 'NAME')}."
    )


def prose_fields(sample: Sequence[Mapping[str, Any]], names: Iterable[str]) -> list[str]:
    textual = {name: texts for name in names if (texts := _texts(sample, name))}
    return [name for name, texts in textual.items() if sum(map(is_prose, texts)) > len(texts) / 2]


def is_prose(text: str) -> bool:
    """Several words, as against an id, a label, a date or a link."""
    return sum(map(str.isalpha, text[:200])) >= 4 and (" " in text.strip() or (len(text) > 8 and not text.isascii()))


def read_records(records: Iterator[Record], reading: Reading, head: Sequence[Record] = ()) -> Iterator[str]:
    """The field is chosen by the first records; or by `head`, those of the whole file, if these are only a part."""
    sample = first_records(records)
    objects = [value for _, value in head or sample if isinstance(value, dict)]
    parts = joined_fields(reading.config.text_field, [name for record in objects for name in record])
    field = "text" if parts or not objects else choose_field(objects, reading)
    for place, value in itertools.chain(sample, records):
        if reading.code_field and not (code := _code_of(value, reading.code_field)):
            reading.bad_record(place, f"the control code, `{reading.code_field}`, is missing or not text")
            continue
        reading.code, reading.url = code if reading.code_field else None, _url_of(value)
        if parts and isinstance(value, dict):
            value = {field: "\n".join(filter(None, (_as_text(value.get(part)) for part in parts)))}
        is_object = isinstance(value, dict)
        if is_object and field not in value:
            reading.bad_record(place, f"the field `{field}` is missing")
        elif (text := _as_text(value[field] if is_object else value)) is None:
            reading.bad_record(place, f"`{field}` is null or not text")
        elif len(text) > MAX_RECORD_SIZE:
            raise reading.too_large(place)
        elif is_damaged(text):
            reading.bad_record(place, "the text is not valid Unicode")
        elif is_object and field == "text" and value.keys() >= _WIKI_FIELDS and "curid=" in str(value["url"]):
            yield clean_article(text, str(value["title"]))
        else:
            yield unwrap(text, reading)


def _url_of(record: Any) -> str | None:
    places = (record, record.get("metadata")) if isinstance(record, dict) else ()
    return next((own["url"] for own in places if isinstance(own, dict) and isinstance(own.get("url"), str)), None)


def _code_of(record: Any, field: str) -> str | None:
    items = record.items() if isinstance(record, dict) else ()
    value = next((value for name, value in items if name.strip().casefold() == field.casefold()), None)
    value = getattr(value, "name", value)
    return " ".join(str(value).split()) if isinstance(value, str | int) else None


def first_records(records: Iterator[Record]) -> list[Record]:
    sample, size = [], 0
    for record in records:
        sample.append(record)
        values = record[1].values() if isinstance(record[1], dict) else [record[1]]
        size += sum(len(value) for value in values if isinstance(value, str | bytes | list))
        if len(sample) == RECORDS_TO_INSPECT or size > MAX_DOCUMENT_CHARACTERS:
            break
    return sample


def _texts(sample: Sequence[Mapping[str, Any]], name: str) -> list[str]:
    return [text for record in sample if (text := _as_text(record.get(name))) and not is_damaged(text)]


def _as_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list) and all(isinstance(paragraph, str) for paragraph in value):
        return "\n".join(value)
    return value if isinstance(value, str) else None
