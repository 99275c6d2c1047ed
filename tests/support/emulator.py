"""A third party's Cloud Storage emulator on loopback, with what it lacks of the real service added.

That is generation preconditions, objects stored with `Content-Encoding: gzip`, a bucket called `tree` that has a
hierarchical namespace, one called `keyed` whose listings have no hashes, as under a customer-managed key, and faults
and latency, which `set_faults` and `set_latency` order.
"""

import contextlib
import functools
import gzip
import http.server
import io
import json
import logging
import random
import re
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

ONE_AT_A_TIME = threading.Lock()
FLAT, TREE, KEYED = "bucket", "tree", "keyed"
DROP, LOSE_ANSWER = "drop", "lose the answer"  # faults beside the HTTP statuses; in the second, the work is done


@contextlib.contextmanager
def running():
    """The address of an emulator in a process of its own."""
    command = [sys.executable, "-m", "tests.support.emulator"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


def set_faults(address, seconds=3600, count=10**9, share=1.0, kinds=(503,), pattern=""):
    """Fail that share of the requests that match, for so long or so many times. Returns how many have failed so far."""
    order = dict(seconds=seconds, count=count, share=share, kinds=kinds, pattern=pattern)
    with urllib.request.urlopen(f"{address}/faults", json.dumps(order).encode()) as answer:
        return int(answer.read())


def set_latency(address, seconds):
    """Of every request."""
    urllib.request.urlopen(f"{address}/latency", str(seconds).encode()).close()


class Faults:
    def __init__(self):
        self.draw, self.dealt = random.Random(0), 0
        self.order(0, 0, 0, (), "")

    def order(self, seconds, count, share, kinds, pattern):
        self.until, self.left, self.share, self.kinds = time.monotonic() + seconds, count, share, kinds
        self.pattern = re.compile(pattern)

    def next(self, request):
        if time.monotonic() > self.until or not self.left or not self.pattern.search(request):
            return None
        if self.draw.random() >= self.share:
            return None
        self.left, self.dealt = self.left - 1, self.dealt + 1
        return self.draw.choice(self.kinds)


class Buckets(Storage):
    """In `tree`, a folder comes with its first object and outlives its last."""

    folders = set()

    def create_file(self, bucket_name, file_name, *rest, **options):
        if bucket_name == TREE:
            self.folders |= {file_name[: slash.end()] for slash in re.finditer("/", file_name)}
        super().create_file(bucket_name, file_name, *rest, **options)

    def get_file_list(self, bucket_name, prefix=None, delimiter=None, *rest, **options):
        objects, prefixes = super().get_file_list(bucket_name, prefix, delimiter, *rest, **options)
        if bucket_name == TREE and delimiter:  # as gcsfs's default client has them listed
            below = re.compile(re.escape(prefix or "") + "[^/]*/")
            prefixes = sorted({*prefixes, *filter(below.fullmatch, self.folders)})
        if bucket_name == KEYED:
            objects = [{key: entry[key] for key in entry.keys() - {"crc32c", "md5Hash"}} for entry in objects]
        return objects, prefixes

    def _write_config_to_file(self):
        """The emulator would write out every object's description after each change."""

    def _bucket_soft_delete_retention_seconds(self, bucket_name):
        return 0


class Handler(RequestHandler):
    faults, latency, contents = Faults(), 0.0, {}

    def serve(self, method):
        if self.path == "/latency":
            Handler.latency = float(self.body())
            return self.answer(200, b"")
        time.sleep(self.latency)
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        bucket = (re.findall("/b/([^/]+)", url.path) or [FLAT])[0]
        name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
        with ONE_AT_A_TIME, contextlib.suppress(ConnectionError):
            described = {}
            with contextlib.suppress(NotFound):
                described = self.storage.get_file_obj(bucket, name)
            self.generation = str(described.get("generation", 0))
            if url.path == "/faults":
                self.faults.order(**json.loads(self.body()))
                return self.answer(200, str(self.faults.dealt).encode())
            if (fault := self.faults.next(f"{method} {urllib.parse.unquote(self.path)}")) == LOSE_ANSWER:
                self.wfile = open("/dev/null", "wb")  # noqa: SIM115
            elif fault:
                self.body()
                return None if fault == DROP else self.answer(fault, b'{"error": {"message": "Try again."}}')

            if query.get("ifGenerationMatch", self.generation) != self.generation:
                self.body()
                return self.send_error(412)
            if query.get("ifGenerationNotMatch") == self.generation != "0":
                return self.send_error(304)
            if "/folders" in url.path:
                return self.serve_folders(method, urllib.parse.unquote(url.path.partition("/folders/")[2]), query)
            if method == "GET" and query.get("alt") == "media" and described.get("contentEncoding") == "gzip":
                return self.serve_gzipped(self.storage.get_file(bucket, name))
            part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if method == "GET" and query.get("alt") == "media" and described and part:
                return self.serve_range(described, bucket, name, int(part[1]), int(part[2]))
            if self.headers.get("Content-Type", "").startswith("multipart/related"):
                self.close_with_crlf()
            return getattr(super(), f"do_{method}")()

    def close_with_crlf(self):
        """gcsfs ends its lines with LF alone, so the emulator's mail parser would drop an object's last CR."""
        body, closing = self.body(), f"\n--{self.headers.get_boundary()}--".encode()
        if body.endswith(closing) and not body.partition(b"\n")[0].endswith(b"\r"):
            body = body.removesuffix(closing) + b"\r" + closing
        self.rfile = io.BytesIO(body)
        self.headers.replace_header("Content-Length", str(len(body)))

    def serve_gzipped(self, stored):
        """Whole, whatever range was asked for, and decompressed unless the client takes gzip."""
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            self.answer(200, stored, {"Content-Encoding": "gzip"})
        else:
            self.answer(200, gzip.decompress(stored))

    def serve_range(self, described, bucket, name, first, last):
        """The emulator would copy the whole object for each range."""
        if (kept := self.contents.get((bucket, name))) is None or kept[0] is not described:
            kept = self.contents[bucket, name] = described, self.storage.get_file(bucket, name)
        if first >= len(content := kept[1]):
            return self.answer(416, b"Request range not satisfiable")
        part = content[first : last + 1]
        return self.answer(206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"})

    def serve_folders(self, method, name, query):
        folders = self.storage.folders
        if method == "GET":
            found = [{"name": own} for own in folders if own.startswith(query.get("prefix", ""))]
            self.answer(200, json.dumps({"items": found}).encode())
        elif self.storage.get_file_list(TREE, name)[0] or any(own.startswith(name) for own in folders - {name}):
            self.answer(409, b"The folder is not empty.")
        else:
            folders.discard(name)
            self.answer(204, b"")

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def end_headers(self):
        if self.command == "GET" and self.generation != "0":
            self.send_header("x-goog-generation", self.generation)
        super().end_headers()

    do_GET, do_POST, do_PUT, do_DELETE = (
        functools.partialmethod(serve, "GET"),
        functools.partialmethod(serve, "POST"),
        functools.partialmethod(serve, "PUT"),
        functools.partialmethod(serve, "DELETE"),
    )


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients are killed in the middle of their requests."""


if __name__ == "__main__":
    logging.disable()
    storage = Buckets(use_memory_fs=True)
    create_bucket(FLAT, storage)
    create_bucket(TREE, storage)
    create_bucket(KEYED, storage)
    storage.get_bucket(TREE)["hierarchicalNamespace"] = {"enabled": True}
    server = Server(("127.0.0.1", 0), functools.partial(Handler, storage))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
