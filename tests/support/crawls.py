"""Made-up pages and WARC files, and texts that differ from each other as real ones do."""

import gzip
import json
import random

WORDS = [
    a + b + c for a in ("ba", "ki", "mo", "tu", "se", "ra", "lo", "ne") for b in "dfghjklmnprstvz" for c in "aeiou"
]
ARTICLE = "The café by the river opened its doors again, and half of the town came to see what had changed there."
PAGE = f"""<!DOCTYPE html><html><head><meta charset="{{}}"><title>News</title><script>var hidden = 1;</script></head>
<body><nav><a href="/">Home</a> <a href="/sport">Sport</a></nav><main><h1>A reopening</h1><p>{ARTICLE}</p></main>
<footer>All rights reserved</footer></body></html>"""
MAIN_TEXT = f"A reopening\n{ARTICLE}"


def distinct_texts(count, words=120, seed=0):
    draw = random.Random(seed)
    return [" ".join(" ".join(draw.choices(WORDS, k=10)) + "." for _ in range(words // 10)) for _ in range(count)]


def json_lines(texts):
    return "".join(json.dumps({"text": text, "url": str(number)}) + "\n" for number, text in enumerate(texts))


def warc_record(kind, content, content_type="application/http; msgtype=response", url="http://example.com/a"):
    headers = f"WARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {content_type}\r\n"
    return f"WARC/1.0\r\n{headers}Content-Length: {len(content)}\r\n\r\n".encode() + content + b"\r\n\r\n"


def response(body, status="200 OK", content_type="text/html", compressed=False):
    headers = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n"
    if compressed:
        headers, body = headers + "Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n", gzip.compress(body)
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    return warc_record("response", f"{headers}\r\n".encode() + body)


def visible_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}
