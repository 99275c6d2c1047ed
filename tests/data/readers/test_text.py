import bz2
import gzip
import json
import lzma
import textwrap

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbert.data.sentences import split_sentences
from jbert.errors import UserError
from tests.support.helpers import prose, read

DOCUMENTS = ["Zoë’s café opens at nine.\nIt closes late.", "東京 is far.\nWe flew there."]
TEXT = "\n\n".join(DOCUMENTS) + "\n"
CLEAN = TEXT.encode()
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}
SAVED_FORMS = {
    "bom.txt": TEXT.encode("utf-8-sig"),
    "crlf.txt": CLEAN.replace(b"\n", b"\r\n"),
    "cr.txt": CLEAN.replace(b"\n", b"\r"),
    "utf16.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.txt": ("\ufeff" + TEXT).encode("utf-16-be"),
    "no_final_newline": CLEAN.rstrip(),
    "spaces.txt": b"\n\n" + CLEAN.replace(b"\n\n", b"\n \t\n"),
    "UPPER.TXT.GZ": gzip.compress(CLEAN),
    "misnamed.txt": gzip.compress(CLEAN),
    "[draft] notes.txt": CLEAN,
    **{f"text.{name}": compress(CLEAN) for name, compress in COMPRESSORS.items()},
    **{f"joined.{name}": compress(CLEAN[:9]) + compress(CLEAN[9:]) for name, compress in COMPRESSORS.items()},
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FORMS[name])
    assert read(tmp_path / name)[0] == DOCUMENTS


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_cut_archive_is_refused(tmp_path, name):
    (tmp_path / "text").write_bytes(COMPRESSORS[name](CLEAN * 1000)[:-12])
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "text")


LEGACY = {
    "cp1252": "“Voilà,” said Zoë – for €5.",
    "latin-1": "Größere Äpfel für die Bären.",
    "cp1250": "Příliš mnoho lidí věří, že se řeka mění.",
    "cp1251": "Это большой дом у реки.",
    "cp1254": "Bütün insanlar hür ve eşit doğarlar.",
    "koi8-r": "Съешь ещё этих булок.",
    "cp850": "Él leyó la declaración.",
    "mac_roman": "A função não é só essa.",
    "shift_jis": "これは大きな家です。",
    "gbk": "这是一座大房子。",
    "big5": "這是一座大房子。",
    "euc-kr": "이것은 큰 집입니다.",
}
LEGACY_LAYOUTS = {
    "a.txt": ("Plain words come first.\n\n", "{}\n\n"),
    "a.csv": ("id,text\n0,Plain words come first.\n", '1,"{}"\n'),
    "a.jsonl": ('{"text": "Plain words come first."}\n\n', '{{"text": "{}"}}\n'),
    "a.json": ('[\n{"text": "Plain words come first."}\n', ', {{"text": "{}"}}\n'),
}


@pytest.mark.parametrize("name", LEGACY_LAYOUTS)
@pytest.mark.parametrize(("encoding", "text"), LEGACY.items(), ids=LEGACY)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding, text):
    opening, row = LEGACY_LAYOUTS[name]
    (tmp_path / name).write_bytes((opening + row.format(text) * 3 + "]" * (name == "a.json")).encode(encoding))
    for options in ({}, {"skip_bad_records": True}):
        with pytest.raises(UserError, match=rf"{name}, line 3: not valid UTF-8.*--encoding=cp1252.*iconv -f cp1252"):
            read(tmp_path, **options)
    assert read(tmp_path, encoding=encoding)[0] == ["Plain words come first.", text, text, text]


@pytest.mark.parametrize("name", LEGACY_LAYOUTS)
def test_a_bad_byte_far_into_a_file_is_refused_with_its_line(tmp_path, name):
    opening, row = LEGACY_LAYOUTS[name]
    before = opening + row.format("Plain words. " * 100) * 1000
    (tmp_path / name).write_bytes((before + row.format("café") + "]" * (name == "a.json")).encode("cp1252"))
    with pytest.raises(UserError, match=f"line {len(before.splitlines()) + 1}: not valid UTF-8.*--encoding"):
        read(tmp_path)


def test_a_bad_byte_in_a_header_is_named_before_the_missing_column(tmp_path):
    (tmp_path / "a.csv").write_bytes("id,Größe\n1,One.\n".encode("cp1252"))
    with pytest.raises(UserError, match="line 1: not valid UTF-8"):
        read(tmp_path, text_field="Größe")


def test_utf16_without_a_mark_is_refused_until_it_is_named(tmp_path):
    (tmp_path / "a.txt").write_bytes("No mark tells of this encoding.".encode("utf-16-le"))
    with pytest.raises(UserError, match="--encoding=utf-16-le"):
        read(tmp_path)
    assert read(tmp_path, encoding="utf-16-le")[0] == ["No mark tells of this encoding."]


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_named_encoding(tmp_path, marked):
    (tmp_path / "a.txt").write_bytes(TEXT.encode(marked))
    assert read(tmp_path, encoding="cp1252")[0] == DOCUMENTS


def test_a_character_across_the_end_of_the_sample_is_not_a_bad_byte(tmp_path):
    (tmp_path / "a.txt").write_text("é\n" * 400_000, "utf-8")
    assert read(tmp_path)[0][0].count("é") == 400_000


def test_one_bad_byte_in_utf8_is_refused_with_its_line(tmp_path):
    (tmp_path / "text.txt").write_bytes(CLEAN + b"caf\xe9\n")
    with pytest.raises(UserError, match=r"text\.txt, line 6: not valid UTF-8"):
        read(tmp_path)
    documents, reader = read(tmp_path, skip_bad_records=True)
    assert (documents, reader.skipped) == (DOCUMENTS, {"not valid UTF-8": 1})


def lay_out(stories, layout):
    def paragraphs(story):
        return [" ".join(story[:-2]), " ".join(story[-2:])]

    if layout == "wrapped":
        return "\n\n\n\n".join("\n\n".join(textwrap.fill(text, 48) for text in paragraphs(story)) for story in stories)
    if layout == "wrapped, no chapters":
        return "\n\n".join(textwrap.fill(" ".join(story), 72) for story in stories)
    if layout == "paragraph a line":
        return "\n\n".join("\n".join(paragraphs(story)) for story in stories)
    if layout == "sentence a line":
        return "\n\n".join("\n".join(story) for story in stories)
    if layout == "document a line":
        return "\n".join(" ".join(story) for story in stories)
    articles = ["A & B\n\n" + "<br>\n".join(paragraphs(story)) + " __NOTOC__\n" for story in stories]
    if layout == "wiki":
        return "".join(f'<doc id="1" url="?curid=1" title="A &amp; B">\n{text}\n</doc>\n' for text in articles)
    return "\n".join(json.dumps({"id": "1", "url": "?curid=1", "title": "A & B", "text": text}) for text in articles)


@pytest.mark.parametrize(
    "layout",
    ["wrapped", "wrapped, no chapters", "paragraph a line", "sentence a line", "document a line", "wiki", "wiki json"],
)
@given(seed=st.integers(0, 9))
def test_every_layout_gives_the_real_sentences_and_documents(tmp_path, layout, seed):
    stories = prose(60, seed)
    (tmp_path / "wiki_00").write_text(lay_out(stories, layout))
    assert list(map(split_sentences, read(tmp_path)[0])) == stories


def test_headings_above_lines_without_spaces_are_not_taken_for_wrapping(tmp_path):
    (tmp_path / "text.txt").write_text(f"第1条\n{'これは大きな家です。' * 6}\n\n" * 5)
    assert len(read(tmp_path)[0]) == 5


def test_the_layout_can_be_named(tmp_path):
    (tmp_path / "text.txt").write_text("One. Two.\nThree.\n")
    assert read(tmp_path)[0] == ["One. Two.\nThree."]
    assert read(tmp_path, layout="lines")[0] == ["One. Two.", "Three."]
    assert read(tmp_path, layout="wrapped")[0] == ["One. Two. Three."]


def test_wiki_markup_goes_and_text_that_resembles_it_stays(tmp_path):
    body = (
        'A &lt;a href="x"&gt;link&lt;/a&gt; to [[Rome|the city]]{{cite web}}, if a < b and c > d in <stdio.h> at AT&T.'
    )
    (tmp_path / "wiki_00").write_text(f'<doc id="1" title="T">\nT\n\n{body}\n[[Category:Cities]]\n</doc>\n')
    assert read(tmp_path)[0][0].strip() == "A link to the city, if a < b and c > d in <stdio.h> at AT&T."


def test_what_is_not_text_is_refused_if_named_and_counted_if_in_a_folder(tmp_path):
    (tmp_path / "a.txt").write_bytes(CLEAN)
    (tmp_path / "b.pdf").write_bytes(b"%PDF-1.7\n")
    (tmp_path / "c.txt").touch()
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1")
    documents, reader = read(tmp_path)
    assert (documents, reader.skipped) == (DOCUMENTS, {"file that is not text": 1, "empty file": 1})
    with pytest.raises(UserError, match="is a PDF"):
        read(tmp_path / "b.pdf")


@pytest.mark.parametrize("unit", ["some words go here. ", "这是一座大房子。"])
def test_a_line_longer_than_a_document_is_cut_with_nothing_lost(tmp_path, unit):
    text = unit * (2_500_000 // len(unit))
    (tmp_path / "line.txt").write_text(text)
    documents, _ = read(tmp_path)
    assert len(documents) == 3
    assert "".join(documents) == text
