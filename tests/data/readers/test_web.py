import gzip

import pytest

from jbert.errors import UserError
from tests.support.crawls import ARTICLE, MAIN_TEXT, PAGE, response, warc_record
from tests.support.helpers import read, write_files

UTF8 = PAGE.format("utf-8").encode()
RECORDS = [
    warc_record("warcinfo", b"software: a crawler", "application/warc-fields"),
    warc_record("request", b"GET /a HTTP/1.1\r\n\r\n", "application/http; msgtype=request"),
    response(UTF8),
    response(UTF8, compressed=True),
    response(PAGE.format("").encode("cp1252"), content_type="text/html; charset=windows-1252"),
    response(UTF8, status="404 Not Found"),
    response(b"\x89PNG", content_type="image/png"),
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.html", UTF8),
        ("saved", b"\xef\xbb\xbf<!-- saved from url -->\r\n" + UTF8),
        ("a.htm.gz", gzip.compress(PAGE.format("iso-8859-1").encode("cp1252"))),
        ("a.html", PAGE.format("utf-16").encode("utf-16")),
        ("fragment.html", f"<h1>A reopening</h1><p>{ARTICLE}</p>".encode()),
    ],
)
def test_a_page_is_its_main_text(tmp_path, name, content):
    assert read(write_files(tmp_path, {name: content}))[0] == [MAIN_TEXT]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_warc_file_is_its_pages_and_counts_the_rest(tmp_path, pack):
    texts, reader = read(write_files(tmp_path, {"crawl": b"".join(map(pack, RECORDS))}))
    assert texts == [MAIN_TEXT] * 3
    assert reader.skipped == {"redirect or error page": 1, "WARC record that is not a page": 1}


def test_a_wet_file_is_its_texts(tmp_path):
    content = RECORDS[0] + warc_record("conversion", MAIN_TEXT.encode(), "text/plain")
    assert read(write_files(tmp_path, {"a.wet": content}))[0] == [MAIN_TEXT]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("cut", [30, len(RECORDS[2]) - 40])
def test_a_crawl_that_is_cut_short_is_refused(tmp_path, pack, cut):
    last = pack(RECORDS[2])
    write_files(tmp_path, {"a.warc": last + last[: min(cut, len(last) - 20)]})
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "a.warc")
