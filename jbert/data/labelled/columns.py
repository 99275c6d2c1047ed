"""Find columns by their usual names, or by the settings that name them."""

import dataclasses
import re
from collections.abc import Sequence

from jbert.config import FieldConfig
from jbert.data.labelled.values import Row
from jbert.data.readers.reading import Reading, option
from jbert.errors import UserError

# In each tuple, an earlier group of names is preferred to a later one.
TEXT = ("text", "sentence content review reviewtext comment commenttext tweet message sms body document utterance")
PAIRS = (
    "sentence1 sentence2, sentencea sentenceb, text1 text2, texta textb, text textpair, text pair, premise hypothesis, "
    "question1 question2, 1string 2string, question sentence, question passage, query passage, query document"
).split(", ")
LABEL = ("label labels goldlabel", "class category target sentiment intent topic rating score quality isduplicate")
CONTEXT = ("context passage paragraph article sent1 ctx", "text document premise prompt questionpropmt")
QUESTION = ("question query",)
CHOICES = ("choices endings options candidateanswers",)
RIGHT_CHOICE = ("label labels goldlabel", "answer answerkey correct correctansweridx")
ANSWERS = ("answers answer answertext",)
WORDS = ("tokens words", "token word", "text sentence")
TAGS = ("tags tag labels label nertags nertag ner", "upos", "postags pos")
_IDS = ("id", "index", "idx", "qid", "questionid", "pairid", "uid", "guid")
_GROUPS = (*TEXT, *PAIRS, *LABEL, *CONTEXT, *QUESTION, *CHOICES, *RIGHT_CHOICE, *ANSWERS, *WORDS, *TAGS, *_IDS)
KNOWN_NAMES = frozenset(" ".join(_GROUPS).split())


def key(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def field_settings(config: FieldConfig) -> list[str]:
    named = (config.text_field, config.pair_field, config.label_field, config.question_field, *config.choice_fields)
    return [name for name in named if name]


@dataclasses.dataclass
class Columns:
    """A table's column names, to be searched by role."""

    names: list[str]
    sample: list[Row]
    reading: Reading

    @property
    def id(self) -> str | None:
        return next((name for wanted in _IDS for name in self.called(wanted)), None)

    def called(self, *groups: str) -> list[str]:
        wanted = " ".join(groups).split()
        return [name for name in self.names if key(name) in wanted]

    def named(self, wanted: str, setting: str) -> str:
        """The column that a setting gives by name or by number."""
        matches = [wanted] if wanted in self.names else self.called(key(wanted)) or self.called(f"{key(wanted)}tags")
        if not matches and wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return self.names[int(wanted) - 1]
        if len(matches) != 1:
            raise self.refusal(f"has {'more than one' if matches else 'no'} column `{wanted}`", setting)
        return matches[0]

    def find(self, setting: str, groups: Sequence[str], taken: Sequence[str | None] = ()) -> str | None:
        if wanted := getattr(self.reading.config, setting):
            return self.named(wanted, setting)
        found = [names for group in groups if (names := [name for name in self.called(group) if name not in taken])]
        if not found:
            return None
        if len(found[0]) > 1:
            raise self.refusal(f"has several columns that could be meant ({', '.join(found[0])})", setting)
        if len(found) > 1:
            self.reading.notice(f"`{found[0][0]}` is used, and not `{found[1][0]}`; {setting} names another column")
        return found[0][0]

    def require(self, what: str, setting: str, groups: Sequence[str], taken: Sequence[str | None] = ()) -> str:
        if (name := self.find(setting, groups, taken)) is None:
            raise self.refusal(f"has no column for the {what}", setting)
        return name

    def refusal(self, problem: str, setting: str) -> UserError:
        how = option(setting, "A,B,C" if setting == "choice_fields" else "NAME")
        return UserError(
            f"{self.reading.path} {problem}. Its columns are: {', '.join(name[:40] for name in self.names[:50])}. "
            f"Say which to use, by name or by number from 1, with {how}."
        )
