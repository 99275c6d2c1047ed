import json
import zipfile
from collections import Counter

import pytest

from jbert.data.cleaning import filters
from jbert.data.cleaning.language import identify, parse_language
from jbert.errors import UserError
from tests.support.crawls import ARTICLE, distinct_texts, json_lines
from tests.support.helpers import refusal, succeeds, write_files

TEXTS = distinct_texts(8)
# Written for these tests.
GERMAN = "Die Fähre fährt täglich um sieben Uhr vom nördlichen Kai über die Förde zur Insel hinüber."
RUSSIAN = "Паром отходит от северного причала в семь часов утра."
BURMESE = "ယခုနှစ်တွင် မိုးစောစောရွာသဖြင့် လယ်သမားများ ပြောင်းဖူး ပိုစိုက်ကြတယ်"
BY_CODE = {
    "kmr": "Ziman û çanda kurdî li herêmê pir girîng e û zarok li dibistanê bi zimanê xwe dixwînin.",
    "ckb": "زمانی کوردی یەکێکە لە زمانە ئێرانییەکان و خەڵکی کوردستان بەم زمانە قسە دەکەن.",
    "zh-Hant": "今年春天雨水來得很早，所以村裡的農民比往年多種了許多玉米。",
    "zh-Hans": "今年春天雨水来得很早，所以村里的农民比往年多种了许多玉米。",
    "fr": "Le maître de l'île a dit que la fête aurait lieu dans la forêt, même s'il pleut ce soir-là.",
    "en": ARTICLE,
}


def cleaned(folder, *flags):
    """The report, and the records that are kept."""
    outcome = succeeds("clean", f"--input={folder / 'in'}", f"--output={folder / 'out'}", "--json", *flags)
    lines = [line for path in sorted(folder.glob("out/*.jsonl")) for line in path.read_bytes().splitlines()]
    return json.loads(outcome.out), list(map(json.loads, lines))


def test_only_the_lines_that_a_rule_names_leave_a_document(tmp_path):
    texts = [f"  {text[:300]}. \r\n\r\n\r\n\t{text[300:]}\n" for text in TEXTS]
    menu, footer = "Home\n\n  Sport\n\nWeather\nContact us\n\n", " We use cookies to give you a better visit.\n"
    write_files(tmp_path, {"in/a.jsonl": json_lines([texts[0], menu + texts[1], *(t + footer for t in texts[2:])])})
    report, records = cleaned(tmp_path)
    assert [record["text"] for record in records] == texts
    assert report["characters"] == len("".join(texts) + menu + footer * 6)


@pytest.mark.parametrize(
    ("text", "written", "read"),
    [
        (GERMAN, "utf-8", "cp1252"),
        (RUSSIAN, "utf-8", "latin-1"),
        (RUSSIAN, "utf-8", "cp1251"),
        (RUSSIAN, "cp1251", "cp1252"),
        (BY_CODE["zh-Hans"], "utf-8", "cp1252"),
        (f"It’s {TEXTS[0]} we’re {TEXTS[1]} don’t", "utf-8", "cp1252"),
    ],
    ids=range(6),
)
def test_mojibake_is_garbled(text, written, read):
    assert filters.is_garbled(text.encode(written).decode(read, "ignore"), None)
    assert not filters.is_garbled(text, None)


@pytest.mark.parametrize("text", ["„Fuß“, „groß“", "“IRMÃ” NÃO", "”HYVÄ” päivää", "«\xa0été\xa0»", "nejvyšší Úštěk"])
def test_true_text_that_looks_like_mojibake_is_not(text):
    assert not filters.is_garbled(text, None)


def test_dots_end_a_burmese_sentence_but_a_marked_teaser_is_cut():
    for ending, is_cut in {"...": False, "....": False, " ……": False, "။…": False, " […]": True}.items():
        assert filters.has_cut_lines("\n".join([BURMESE + ending] * 4), None) == is_cut
    assert filters.has_cut_lines("The ferry leaves the....\n" * 4, None)


@pytest.mark.parametrize(
    "address",
    "jörg.weiß@example.org ящик@пример.рф a@münchen.example o'neil@example.ie 用户@例子.中国 संपर्क@डाटा.भारत "
    "a@example.xn--p1ai δοκιμή@παράδειγμα.ελ 홍길동@example.kr".split(),
)
def test_an_address_is_masked_whole_in_any_script(address):
    assert filters.masked(f"Ask '{address}'. Or @zoë, 3@1.50", Counter()) == "Ask 'email@example.com'. Or @zoë, 3@1.50"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *((code, [code]) for code in BY_CODE),
        ("ku", ["kmr", "ckb"]),
        ("zh-TW", ["zh-Hant"]),
        ("zh", ["zh-Hant", "zh-Hans"]),
    ],
)
def test_a_code_keeps_its_own_language_alone(code, expected):
    language = parse_language(code)
    assert [name for name, text in BY_CODE.items() if language.fits(text, identify(text), 0)] == expected


def test_an_unknown_language_in_a_shared_script_must_be_insisted_on():
    with pytest.raises(UserError, match="--language=bm-Latn"):
        parse_language("bm")
    assert parse_language("bm-Latn").fits(ARTICLE, identify(ARTICLE), 0.9)


@pytest.mark.parametrize("flags", [[], ["--language=en,de"]])
def test_a_document_in_doubt_is_dropped_on_request(tmp_path, flags):
    write_files(tmp_path, {"in/a.jsonl": json_lines([ARTICLE, f"{GERMAN} {ARTICLE}"])})
    assert [record["text"] for record in cleaned(tmp_path, "--min-confidence=0.8", *flags)[1]] == [ARTICLE]


def test_deleted_parts_are_made_again_and_a_kills_leavings_go(tmp_path):
    write_files(tmp_path, {"in/a.jsonl": json_lines(TEXTS)})
    first = cleaned(tmp_path)
    (tmp_path / "out/part-000000.jsonl").rename(partial := tmp_path / "out/.part-000000.jsonl.0a1b2c3d.partial")
    assert cleaned(tmp_path) == first
    assert not partial.exists()


def test_an_archive_is_read_unless_its_content_is_there_already_and_then_it_is_counted(tmp_path):
    write_files(tmp_path, {"in/a.txt": TEXTS[0], "in/b.jsonl": json_lines(TEXTS[3:4])})
    for name, text in {"same.zip": TEXTS[0], "other.zip": TEXTS[1], "citation.zip": TEXTS[2]}.items():
        with zipfile.ZipFile(tmp_path / "in" / name, "w") as archive:
            archive.writestr("a.txt", text)
    report, records = cleaned(tmp_path)
    assert sorted(record["text"] for record in records) == sorted(TEXTS[:4])
    assert report["skipped"] == {"archive whose files lie unpacked beside it": 1}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_named_encoding_reaches_the_files_to_exclude(tmp_path, encoding):
    write_files(tmp_path, {"in/a.jsonl": json_lines([GERMAN, TEXTS[0]]), "quiz.txt": GERMAN.encode(encoding)})
    exclude = f"--exclude={tmp_path / 'quiz.txt'}"
    if encoding == "cp1252":
        assert "--encoding=cp1252" in refusal("clean", f"--input={tmp_path / 'in'}", f"--output={tmp_path}/o", exclude)
    assert [record["text"] for record in cleaned(tmp_path, exclude, "--encoding=cp1252")[1]] == TEXTS[:1]
