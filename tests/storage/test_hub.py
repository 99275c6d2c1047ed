"""The real hub client against a small hub on loopback."""

import errno
import hashlib
import http.server
import json
import re
import shutil
import threading

import huggingface_hub.constants
import pytest

import jbert as api
from jbert.errors import UserError
from jbert.tokenizer import load_tokenizer
from tests.support.helpers import jbert, refusal
from tests.support.published import publish

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """It has one repository. `trouble` may answer a file's request with a status and an error code."""

    def do_HEAD(self):
        repository, revision, name = re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", self.path).groups()
        commit = self.server.refs.get(revision, revision)
        file = self.server.root / commit / name
        status, code = self.server.trouble(name) or (200, "")
        if repository != "owner/model":
            status, code = 401, "RepoNotFound"
        elif status == 200 and not file.exists():
            status, code = 404, "EntryNotFound" if file.parent.exists() else "RevisionNotFound"
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit, "X-Error-Code": code}
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for commit, spread in {FIRST: 0.2, SECOND: 0.3}.items():
        publish(root / commit, "BertForMaskedLM", spread=spread, num_hidden_layers=1)
    settings = root / SECOND / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": False}))
    return root


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.refs, server.trouble = commits, {"main": FIRST, "v2": SECOND}, lambda name: None
        address = f"http://127.0.0.1:{server.server_port}"
        template = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            huggingface_hub.constants.ENDPOINT, address
        )
        for name, value in dict(
            ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / "hub")
        ).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own tries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def identity(model):
    return model.tokenizer.encode("The"), float(model.params["mlm"]["bias"][0])


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, commits):
    assert identity(api.load("owner/model")) == identity(api.load(commits / FIRST))
    for revision in ("v2", SECOND):
        assert identity(api.load(f"owner/model@{revision}")) == identity(api.load(commits / SECOND))
    with pytest.raises(UserError, match="no such revision"):
        api.load("owner/model@v3")


def test_all_files_come_from_one_commit(hub, commits):
    hub.trouble = lambda name: hub.refs.update(main=SECOND) if name != "config.json" else None
    assert identity(api.load("owner/model")) == identity(api.load(commits / FIRST))
    assert hub.refs["main"] == SECOND


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors", "added_tokens.json"])
@pytest.mark.parametrize("status", [429, 503])
def test_only_a_404_means_that_a_file_is_absent(hub, commits, tmp_path, name, status):
    hub.trouble = lambda wanted: (status, "") if wanted == name else None
    outcome = jbert("export", "--model=owner/model@v2", f"--output={tmp_path / 'out'}")
    assert (outcome.status, name in outcome.err, str(status) in outcome.err) == (75, True, True), outcome.err

    failures = iter([(status, "")] * 3)
    hub.trouble = lambda wanted: next(failures, None) if wanted == name else None
    assert identity(api.load("owner/model@v2")) == identity(api.load(commits / SECOND))


def test_a_cached_model_needs_no_hub(hub):
    expected = identity(api.load("owner/model"))
    hub.trouble = lambda name: (503, "")
    assert identity(api.load("owner/model")) == expected


def test_a_gated_or_unknown_model_and_a_full_disk_are_named(hub, tmp_path, monkeypatch):
    output = f"--output={tmp_path / 'out'}"
    assert "neither a folder nor on the Hugging Face hub" in refusal("export", "--model=owner/other", output)
    hub.trouble = lambda name: (401, "GatedRepo")
    assert re.search("owner/model is gated.*hf auth login", refusal("export", "--model=owner/model", output))

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.trouble = lambda name: None
    monkeypatch.setattr("huggingface_hub.file_download.http_get", full)
    assert re.search("No space left on device.*HF_HOME", refusal("export", "--model=owner/model", output))


@pytest.mark.slow
def test_a_run_resumes_from_the_commit_that_it_recorded(hub, tmp_path, corpus_file):
    settings = {"pretrain.teacher": "owner/model", "data.train": corpus_file, "train.steps": 2, "train.seq_len": 32}
    settings |= {"train.save_every": 1, "train.batch_size": 4, "train.eval_batches": 1}
    command = ["train", "--config=mini/distilbert", f"--workdir={tmp_path / 'run'}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    first = jbert(*command)
    assert json.loads((tmp_path / "run/run.json").read_text())["revisions"] == {"owner/model": FIRST}

    hub.refs["main"] = SECOND
    for gone in ("hub", "run/checkpoints/2"):  # as on a new machine
        shutil.rmtree(tmp_path / gone)
    resumed = jbert(*command)
    assert (resumed.status, "resuming from step 1" in resumed.err, resumed.out) == (0, True, first.out)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"])
def test_offline_a_file_is_absent_only_if_the_cache_knows_that(hub, tmp_path, monkeypatch, name):
    def ids(offline):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        return load_tokenizer("owner/model@v2").encode("The")

    expected = ids(offline=False)
    assert ids(offline=True) == expected
    next((tmp_path / "hub").rglob(name)).unlink()  # the file, or the note that there is none
    with pytest.raises(UserError, match=f"{name}.*once without HF_HUB_OFFLINE"):
        ids(offline=True)
    assert ids(offline=False) == ids(offline=True) == expected
