import gzip

import pytest

from jbert.data.readers.web import MAX_PAGE_DEPTH
from jbert.errors import UserError
from tests.support.crawls import distinct_texts, response, warc_record
from tests.support.helpers import read, write_files

TEXTS = distinct_texts(5)
PAGES = [f"<html><p>{text}</p></html>".encode() for text in TEXTS]
RECORDS = list(map(response, PAGES))
DAMAGE = {
    "opening": lambda record: record.replace(b"WARC/", b"W?RC/"),
    "no length": lambda record: record.replace(b"Content-Length", b"Content-?"),
    "too long": lambda record: record.replace(b"Length: ", b"Length: 1"),
    "far too long": lambda record: record.replace(b"Length: ", b"Length: 99"),
    "cut in the body": lambda record: record[:-300],
    "cut in the header": lambda record: record[:40],
}


def assert_only_one_is_lost(folder, name, records, place):
    write_files(folder, {name: b"".join(records)})
    with pytest.raises(UserError, match=f"record {place + 1}: .*--skip-bad-records"):
        read(folder)
    texts, reader = read(folder, skip_bad_records=True)
    assert (texts, reader.skipped.total()) == (TEXTS[:place] + TEXTS[place + 1 :], 1)


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_costs_only_itself(tmp_path, damage, place):
    records = [DAMAGE[damage](record) if number == place else record for number, record in enumerate(RECORDS)]
    assert_only_one_is_lost(tmp_path, "a.warc", records, place)


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("damage", [lambda member: member[:200], lambda member: member[:200] + b"??" + member[202:]])
def test_a_damaged_gzip_member_costs_only_itself(tmp_path, damage, place):
    members = list(map(gzip.compress, RECORDS))
    members[place] = damage(members[place])
    assert_only_one_is_lost(tmp_path, "a.warc.gz", members, place)


def test_damage_that_would_cost_the_rest_of_the_file_is_never_skipped(tmp_path):
    whole = gzip.compress(b"".join(RECORDS))
    with pytest.raises(UserError, match="fetch it again"):
        read(write_files(tmp_path, {"a.warc.gz": whole[:900] + b"??" + whole[902:]}), skip_bad_records=True)


def test_a_text_keeps_its_white_space_and_may_quote_a_record(tmp_path):
    text = f"  An example:\n\n{RECORDS[0].decode()}\tThat was it.\n"
    content = warc_record("conversion", text.encode(), "text/plain") + RECORDS[1]
    assert read(write_files(tmp_path, {"a.wet": content}))[0] == [text, TEXTS[1]]


def chunked(body):
    return b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)


BOTH = "Content-Encoding: gzip\r\nTransfer-Encoding: chunked"


@pytest.mark.parametrize(
    ("headers", "body", "is_read"),
    [
        *((f"Content-Encoding: {coding}", PAGES[0], True) for coding in ("gzip", "br", "deflate", "zstd", "utf-8")),
        ("Transfer-Encoding: chunked", PAGES[0], True),
        (BOTH, PAGES[0], True),
        (BOTH, gzip.compress(PAGES[0]), True),
        (BOTH, chunked(PAGES[0]), True),
        ("Content-Encoding: gzip", gzip.compress(PAGES[0])[:10] + b"\xff" * 99, False),
    ],
    ids=range(10),
)
def test_a_body_is_read_whichever_codings_the_crawler_undid(tmp_path, headers, body, is_read):
    record = warc_record("response", f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n{headers}\r\n\r\n".encode() + body)
    texts, reader = read(write_files(tmp_path, {"a.warc": record + RECORDS[1]}))
    assert (texts, reader.skipped.total()) == (TEXTS[not is_read : 2], not is_read)


def test_a_page_that_is_too_deep_is_counted_and_a_wide_one_is_read(tmp_path):
    pages = {
        "a.html": "<span>" * (MAX_PAGE_DEPTH - 2) + TEXTS[0],
        "b.html": "<p>Wide." * 10_000,
        "c.html": "<div>" * MAX_PAGE_DEPTH + TEXTS[1],
        "d.warc": response(b"<span>" * 200_000 + b"</b>" * 200_000) + RECORDS[2],
    }
    texts, reader = read(write_files(tmp_path, pages))
    assert texts == [TEXTS[0], "\n".join(["Wide."] * 10_000), TEXTS[2]]
    assert reader.skipped == {"page nested deeper than the limit of 1,000 elements": 2}
