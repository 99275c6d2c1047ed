"""Buckets under a customer-managed key, TFDS in a bucket, and tokens from a metadata server that fails."""

import errno
import http.server
import threading
import uuid

import pytest

from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.storage import buckets
from jbert.storage.files import files_in, local_copy, to_path, write_bytes
from jbert.training import checkpoints
from tests.support.datasets import build_tfds
from tests.support.emulator import KEYED
from tests.support.helpers import python, read


@pytest.fixture
def keyed_bucket(emulator):
    folder = to_path(f"gs://{KEYED}/{uuid.uuid4().hex}")
    write_bytes(folder / "a.txt", b"first")
    assert "crc32c" not in buckets.objects_in(folder)["a.txt"]
    return folder


def test_a_checkpoint_under_a_customer_managed_key_is_sealed_and_checked(keyed_bucket):
    checkpoints.seal(keyed_bucket)
    assert checkpoints.damage(keyed_bucket) is None
    write_bytes(keyed_bucket / "a.txt", b"other")
    assert checkpoints.damage(keyed_bucket) == "a.txt has changed"


def test_a_change_under_a_customer_managed_key_is_noticed_although_the_size_stays(keyed_bucket):
    def digests():
        return {file.checksum for end in ("", "/a.txt", "/*.txt") for file in find_files([f"{keyed_bucket}{end}"])}

    (before,) = digests()
    assert (local_copy(keyed_bucket) / "a.txt").read_bytes() == b"first"
    write_bytes(keyed_bucket / "a.txt", b"other")
    assert digests().isdisjoint({before, None})
    assert (local_copy(keyed_bucket) / "a.txt").read_bytes() == b"other"


def test_an_object_that_is_deleted_after_the_listing_is_left_out(keyed_bucket):
    listing = buckets.objects_in(keyed_bucket)
    buckets.remove(keyed_bucket, ["a.txt"])
    assert buckets.with_hashes(listing) == {}


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_a_tfds_data_set_is_read_from_a_bucket(bucket, tmp_path, monkeypatch, file_format):
    texts = [f"This is note {number}." for number in range(12)]
    build_tfds(tmp_path, texts, file_format)
    buckets.upload(tmp_path, bucket, files_in(tmp_path))
    monkeypatch.setenv("TFDS_DATA_DIR", str(bucket))
    for name in (f"{bucket}/notes", "notes"):
        assert sorted(read(f"tfds:{name}")[0]) == sorted(texts)


def test_a_full_disk_is_not_taken_for_a_damaged_shard(bucket, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    build_tfds(tmp_path, ["One note.", "Another note."], "array_record")
    buckets.upload(tmp_path, bucket, files_in(tmp_path))
    monkeypatch.setattr(buckets.file_system(bucket), "get_file", fill_the_disk)
    with pytest.raises(UserError, match=r"No space left.*TMPDIR"):
        read(f"tfds:{bucket}/notes")


# google-auth reads the metadata server's address when it is imported, so this needs a process of its own.
LIST_WITH_THE_MACHINE_S_TOKEN = """
import asyncio, sys, time
import google.auth.compute_engine
from jbert.cli import main
from jbert.storage import buckets

sleep = asyncio.sleep
asyncio.sleep, time.sleep = lambda _: sleep(0), lambda _: None
buckets.file_system("gs://").credentials.credentials = google.auth.compute_engine.Credentials()
sys.modules["jbert.storage.gcs_client"].PATIENCE_SECONDS = 0
sys.exit(main(["vocab", "--input=gs://bucket/text", f"--output={sys.argv[1]}"]))
"""


@pytest.mark.parametrize(("answer", "status"), [(503, 75), (404, 2)], ids=["outage", "no service account"])
def test_a_token_that_the_metadata_server_fails_to_give(emulator, monkeypatch, tmp_path, answer, status):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(answer)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{server.server_port}")
        outcome = python(LIST_WITH_THE_MACHINE_S_TOKEN, tmp_path / "vocabulary")
        server.shutdown()
    assert (outcome.returncode, "Invalid Credentials" in outcome.stderr) == (status, True), outcome.stderr
