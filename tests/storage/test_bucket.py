"""gs://, through the real clients and an emulator on loopback."""

import gzip
import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from jbert.data.corpus import prepare
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.storage import buckets
from jbert.storage.files import files_in, local_copy, new_folder, write_bytes
from jbert.training.records import read_metrics
from tests.support.helpers import jbert, read, refusal
from tests.support.workdirs import assert_same_run


def test_a_file_a_folder_and_a_glob(bucket):
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["Three."]}), table)
    objects = {
        "text/a.txt.gz": gzip.compress(b"One."),
        "text/b.jsonl": b'{"text": "Two."}',
        "text/more/c.parquet": table.getvalue(),
        "text_other/d.txt": b"Four.",
    }
    for name, content in objects.items():
        write_bytes(bucket / name, content)
    assert read(f"{bucket}/text/b.jsonl")[0] == ["Two."]
    assert read(f"{bucket}/text/")[0] == ["One.", "Two.", "Three."]
    assert read(f"{bucket}/*/*.txt*")[0] == ["One.", "Four."]
    with pytest.raises(UserError, match="No file matches"):
        read(f"{bucket}/nothing")

    before = find_files([f"{bucket}/text"])
    write_bytes(bucket / "text/b.jsonl", b'{"text": "Owt."}')
    after = find_files([f"{bucket}/text"])
    assert [old.checksum == new.checksum for old, new in zip(before, after, strict=True)] == [True, False, True]


def test_a_bucket_that_is_not_there_is_refused(emulator, small_flags):
    assert "Cannot list gs://misspelt" in refusal("train", *small_flags, "--workdir=gs://misspelt/run")
    assert "neither a local path nor on gs://" in refusal("train", *small_flags, "--workdir=s3://bucket/run")


def test_machines_share_the_making_of_a_store(bucket, corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "GROUP_BYTES", 1)
    documents = corpus_file.read_text().split("\n\n")
    for number in range(3):
        write_bytes(bucket / f"text/{number}.txt", "\n\n".join(documents[number::3]).encode())
    assert jbert("vocab", f"--input={bucket}/text", f"--output={bucket}/vocab", "--size=60").status == 0
    command = ["prepare", f"--input={bucket}/text", f"--tokenizer={bucket}/vocab", "--json"]
    for number in (2, 1):
        monkeypatch.setenv("JBERT_CACHE", str(tmp_path / f"machine{number}"))
        report = json.loads(jbert(*command, f"--output={bucket}/store", f"--share={number}/2").out)
        assert report["complete"] == (number == 1)
    assert json.loads(jbert(*command, f"--output={tmp_path / 'store'}").out) == report
    local = [name for name in files_in(tmp_path / "store") if not name.startswith(".")]
    assert files_in(bucket / "store") == local
    assert all((bucket / "store" / name).read_bytes() == (tmp_path / "store" / name).read_bytes() for name in local)


def test_a_copy_follows_its_source_and_needs_room(bucket, monkeypatch):
    write_bytes(bucket / "a", b"one")
    assert (local_copy(bucket) / "a").read_bytes() == b"one"
    write_bytes(bucket / "a", b"two")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=2))  # noqa: B008
        with pytest.raises(UserError, match="JBERT_CACHE"):
            local_copy(bucket)
    assert (local_copy(bucket) / "a").read_bytes() == b"two"


def test_a_failed_upload_leaves_nothing(bucket, monkeypatch):
    upload = buckets.upload
    monkeypatch.setattr(buckets, "upload", lambda *given: 1 / 0 if given[2] == ["config.json"] else upload(*given))

    def export():
        with new_folder(bucket) as folder:
            (folder / "weights").write_text("1")
            (folder / "config.json").write_text("{}")

    with pytest.raises(ZeroDivisionError):
        export()
    assert files_in(bucket) == []


@pytest.mark.slow
def test_a_run_trains_resumes_and_exports_in_a_bucket(bucket, small_flags, finished_run, corpus_file, tmp_path):
    reference, run = finished_run[0], bucket / "run"
    jbert("prepare", f"--input={corpus_file}", f"--tokenizer={reference}", f"--output={bucket}/store")
    command = ["train", *small_flags, f"--workdir={run}", f"--config.data.train={bucket}/store"]
    outcome = jbert(*command)
    assert outcome.status == 0, outcome.err
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["14", "16", "20"]

    victim = next(name for name in files_in(run) if name.startswith("checkpoints/20/params/ocdbt.process_0/d/"))
    write_bytes(run / victim, (run / victim).read_bytes()[::-1])
    assert "damaged" in refusal("export", f"--model={run}", f"--output={bucket}/hf")
    resumed = jbert(*command)
    assert "20.damaged-1, and the run goes on from step 16" in resumed.err
    assert (run / victim.replace("/20/", "/20.damaged-1/")).exists()
    assert_same_run(run, reference)
    assert len(read_metrics(run)) == 21
    assert len(files_in(run / "tensorboard")) == 1
    assert (run / "loss.png").exists()

    assert jbert("export", f"--model={run}", f"--output={bucket}/hf").status == 0
    jbert("export", f"--model={reference}", f"--output={tmp_path / 'hf'}")
    assert (bucket / "hf/model.safetensors").read_bytes() == (tmp_path / "hf/model.safetensors").read_bytes()
    assert "already finished" in jbert(*command, f"--workdir={local_copy(run)}").err
