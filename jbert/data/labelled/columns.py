"""Find columns by their usual names, or by the settings that name them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jbert.config import FieldConfig
from jbert.data.labelled.values import Row
from jbert.data.readers.fields import joined_fields, key, prose_fields
from jbert.data.readers.reading import Reading, option
from jbert.errors import UserError

# How a model's training data was read, so that later files can be read alike. It holds the settings that name the
# columns, the `width` of a table whose columns are named by number, `choice_labels`, whether the texts are `pairs` or
# whole `files`, and perhaps `TEXT_ALONE`. An encoder-decoder's also holds the `prefix` of its sources, its
# `directions`, whether it `translates`, and its `languages` with their prefixes. A reranker's says that it `reranks`.
Inputs = Mapping[str, Any]
TEXT_ALONE = {"text_alone": True}  # beside a `query` column, `text` is read by itself and not as half of a pair

FIELDS = ("text_field", "pair_field", "label_field", "question_field", "choice_fields")

# In each tuple, an earlier group of names is preferred to a later one.
TEXT = ("text", "sentence content review reviewtext comment commenttext tweet message sms body document utterance")
PAIRS = (
    "sentence1 sentence2, sentencea sentenceb, text1 text2, texta textb, text textpair, text pair, premise hypothesis, "
    "question1 question2, 1string 2string, question sentence, question passage, query passage, query document"
).split(", ")
QUERIES_WITH_TEXTS = ["query text", "query doc", "question text", "question context"]
LABEL = ("label labels goldlabel", "class category target sentiment intent topic rating score quality isduplicate")
CONTEXT = ("context passage paragraph article sent1 ctx", "text document premise prompt questionpropmt")
QUESTION = ("question query",)
CHOICES = ("choices endings options candidateanswers",)
RIGHT_CHOICE = ("label labels goldlabel", "answer answerkey correct correctansweridx")
ANSWERS = ("answers answer answertext",)
WORDS = ("tokens words", "token word", "text sentence")
TAGS = ("tags tag labels label nertags nertag ner", "upos", "postags pos")
SENTENCE_IDS = "sentence sentenceid sentid sentenceidx"
_IDS = ("id", "index", "idx", "qid", "questionid", "pairid", "uid", "guid")
_GROUPS = (*TEXT, *PAIRS, *LABEL, *CONTEXT, *QUESTION, *CHOICES, *RIGHT_CHOICE, *ANSWERS, *WORDS, *TAGS, *_IDS)
KNOWN_NAMES = frozenset(" ".join(_GROUPS).split())


def field_settings(config: FieldConfig, trained: Inputs) -> list[str]:
    """Return every column that a setting names, or that the model was trained on."""
    values = [value for field in FIELDS for value in (getattr(config, field), trained.get(field)) if value]
    names = [name for value in values for name in ([value] if isinstance(value, str) else value)]
    return names + [part.strip() for name in names if "," in name for part in name.split(",")]


@dataclasses.dataclass
class Columns:
    """A table's column names, to be searched by role."""

    names: list[str]
    sample: list[Row]
    reading: Reading
    trained: Inputs = dataclasses.field(default_factory=dict)
    has_header: bool = True

    @property
    def id(self) -> str | None:
        return next((name for usual in _IDS for name in self.called(usual)), None)

    def called(self, *groups: str) -> list[str]:
        """Return the columns whose keys are among the space-separated names in these groups."""
        keys = " ".join(groups).split()
        return [name for name in self.names if key(name) in keys]

    def named(self, name: str, setting: str) -> str:
        """Return the column that a setting gives by name or by number."""
        matches = [name] if name in self.names else self.called(key(name)) or self.called(f"{key(name)}tags")
        if not matches and name.isdecimal() and 1 <= int(name) <= len(self.names):
            return self.names[int(name) - 1]
        if len(matches) != 1:
            raise self.refusal(f"has {'more than one' if matches else 'no'} column `{name}`", setting)
        return matches[0]

    def recalled(self, name: str | None) -> str | None:
        """Return the column that the model was trained on, if this table has it."""
        if not name:
            return None
        if name in self.names or len(self.called(key(name))) == 1:
            return self.named(name, "")
        width = self.trained.get("width")
        is_alike = width is None or (width == len(self.names) and not self.has_header)
        if name.isdecimal() and is_alike and 1 <= int(name) <= len(self.names):
            return self.names[int(name) - 1]
        return None

    def as_inputs(self, **chosen: str | list[str] | None) -> dict[str, Any]:
        """Return the columns in use, by setting. No column may have two roles."""
        named = {setting: value for setting, value in chosen.items() if value}
        roles: dict[str, str] = {}
        for setting, value in named.items():
            for name in [value] if isinstance(value, str) else value:
                before = self.trained.get(setting)
                is_other = isinstance(before, str) and not before.isdecimal() and key(before) != key(name)
                if is_other and not getattr(self.reading.config, setting) and len(self.names) > 1:
                    self.reading.notice(f"there is no column `{before}`, which training read, so `{name}` is used")
                for part in joined_fields(name, set(self.names) - {name}) or [name]:
                    if roles.setdefault(part, setting) != setting:
                        raise self.refusal(f"would have `{part}` as both {roles[part]} and {setting}", setting)
        if self.has_header:
            return named

        def number(name: str | list[str]) -> Any:
            return str(self.names.index(name) + 1) if isinstance(name, str) else list(map(number, name))

        return {setting: number(value) for setting, value in named.items()} | {"width": len(self.names)}

    def find(self, setting: str, groups: Sequence[str], taken: Sequence[str | None] = ()) -> str | None:
        """Return the column that the setting names, or that training read, or else that has a usual name."""
        if requested := getattr(self.reading.config, setting):
            return self.named(requested, setting)
        if (recalled := self.recalled(self.trained.get(setting))) and recalled not in taken:
            return recalled
        matches = [names for group in groups if (names := [name for name in self.called(group) if name not in taken])]
        if not matches:
            return None
        if len(matches[0]) > 1:
            raise self.refusal(f"has several columns that could be meant ({', '.join(matches[0])})", setting)
        if len(matches) > 1:
            self.reading.notice(f"`{matches[0][0]}` is used, and not `{matches[1][0]}`; {setting} names another column")
        return matches[0][0]

    def require(self, what: str, setting: str, groups: Sequence[str], taken: Sequence[str | None] = ()) -> str:
        if (name := self.find(setting, groups, taken)) is None:
            raise self.refusal(f"has no column for the {what}", setting)
        return name

    def prose(self) -> list[str]:
        """Return the columns that hold prose, or the only column whatever it holds."""
        return prose_fields(self.sample, self.names) if len(self.names) > 1 else self.names

    def refusal(self, problem: str, setting: str) -> UserError:
        """Return an error that says how to name a column by `setting`, which is a config key or a flag."""
        value = "A,B,C" if setting == "choice_fields" else "NAME"
        how = f"{setting}={value}" if setting.startswith("--") else option(setting, value)
        return UserError(
            f"{self.reading.path} {problem}. Its columns are: {', '.join(name[:40] for name in self.names[:50])}. "
            f"Say which to use, by name or by number from 1, with {how}."
        )
