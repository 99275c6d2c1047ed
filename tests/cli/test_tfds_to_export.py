import json

import pytest
import transformers

from jbert.training.records import read_metrics
from tests.support.datasets import build_tfds
from tests.support.helpers import jbert, prose


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
def test_a_tfds_data_set_goes_through_vocabulary_store_training_and_export(small_flags, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    build_tfds(tmp_path / "tfds", [" ".join(story) for story in prose(40)], "array_record")
    source = "--input=tfds:notes/20260101.en"
    assert jbert("vocab", source, "--output=vocab", "--size=60", f"--kind={kind}").status == 0
    assert json.loads(jbert("prepare", source, "--output=store", "--tokenizer=vocab", "--json").out)["documents"] == 40
    data = ["--config.data.train=tfds:notes/20260101.en", "--config.data.tokenizer=vocab"]
    assert jbert("train", *small_flags, *data, "--config.train.long_fraction=0", "--workdir=run").status == 0
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["eval/mlm_loss"] < first["eval/mlm_loss"]
    assert jbert("export", "--model=run", "--output=hf").status == 0
    guesses = transformers.pipeline("fill-mask", "./hf", device="cpu")("The cat sees the [MASK].")
    assert 0 < guesses[-1]["score"] < guesses[0]["score"] < 1
