"""gs:// inputs, through the real gcsfs client and a stand-in for the storage API on loopback."""

import base64
import gzip
import hashlib
import http.server
import io
import json
import threading
import urllib.parse

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from jbert.data.sources import find_files
from jbert.errors import UserError
from tests.helpers import read


class Storage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urllib.parse.urlsplit(self.path), self.server.objects
        query = dict(urllib.parse.parse_qsl(url.query))
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        if "/b/corpora" not in url.path or (name and name not in objects):
            self.reply(404, {"error": {"code": 404, "message": "Not Found"}})
        elif query.get("alt") == "media":
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            self.reply(206, objects[name][int(first) : int(last) + 1 if last else None])
        elif name:
            self.reply(200, self.describe(name))
        else:
            prefix = query.get("prefix", "")
            names = [name for name in objects if name.startswith(prefix)]
            deeper = [name for name in names if query.get("delimiter") and "/" in name.removeprefix(prefix)]
            folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
            items = [self.describe(name) for name in names if name not in deeper]
            self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})

    def describe(self, name):
        content = self.server.objects[name]
        checksum = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {"kind": "storage#object", "bucket": "corpora", "name": name, "size": len(content), "md5Hash": checksum}

    def reply(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["Three."]}), table)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.objects = {
            "text/a.txt.gz": gzip.compress(b"One."),
            "text/b.jsonl": b'{"text": "Two."}',
            "text/more/c.parquet": table.getvalue(),
            "text_other/d.txt": b"Four.",
        }
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "skip_instance_cache": True})
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.objects
        server.shutdown()


def test_a_file_a_folder_and_a_glob(bucket):
    assert read("gs://corpora/text/b.jsonl")[0] == ["Two."]
    assert read("gs://corpora/text/")[0] == ["One.", "Two.", "Three."]
    assert read("gs://corpora/*/*.txt*")[0] == ["One.", "Four."]
    with pytest.raises(UserError, match="No file matches"):
        read("gs://corpora/nothing")

    before = find_files(["gs://corpora/text"])
    bucket["text/b.jsonl"] = b'{"text": "Owt."}'
    after = find_files(["gs://corpora/text"])
    assert [old.checksum == new.checksum for old, new in zip(before, after, strict=True)] == [True, False, True]
