import json

import pandas as pd
import pytest

from jbert.training.records import read_metrics
from tests.support.experiments import HELD_OUT, TRAIN
from tests.support.helpers import flags, refusal, succeeds, write_files


def command(folder, models, train, test, **settings):
    write_files(folder, {name: pd.DataFrame(rows).to_csv() for name, rows in {"a.csv": train, "b.csv": test}.items()})
    settings = {"data.train": folder / "a.csv", "train.seq_len": 32, "train.batch_size": 8} | settings
    named = [f"--model={model}" for model in models]
    return ["compare", *named, "--config=finetune/classify", f"--workdir={folder / 'runs'}", *flags(settings)]


@pytest.mark.slow
def test_a_model_does_not_differ_from_itself(encoder, tmp_path):
    own = [*command(tmp_path, [encoder, encoder], TRAIN, HELD_OUT, **{"train.steps": 3}), "--seeds=2"]
    assert "no clear difference" in succeeds(*own, f"--data={tmp_path / 'b.csv'}").out
    first, second = json.loads((tmp_path / "runs" / "results.json").read_text())["models"]
    assert (second["difference"], second["interval"], second["p_value"]) == (0, [0, 0], 1)
    losses = [read_metrics(tmp_path / run)[-1]["loss"] for run in first["workdirs"] + second["workdirs"]]
    assert losses[0] == losses[2] != losses[1] == losses[3]
    assert len({*first["workdirs"], *second["workdirs"]}) == 4


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--seeds=1"], "One seed"),
        (["--config.seed=3"], "sets seed itself"),
        (["--config=continue"], "does not fine-tune"),
        (["--data=missing.csv"], "missing.csv"),
        (["--model=./missing"], "./missing is not a folder"),
    ],
)
def test_a_mistake_is_refused_before_any_run(encoder, tmp_path, more, message):
    assert message in refusal(*command(tmp_path, [encoder, encoder], TRAIN, HELD_OUT), *more)
    assert not (tmp_path / "runs").exists()


def test_a_folder_of_other_things_or_of_other_weights_is_refused(encoder, tmp_path):
    own = command(tmp_path, [encoder, encoder], TRAIN, HELD_OUT)
    write_files(tmp_path, {"runs/results.json": "mine"})
    assert "is not a comparison's folder" in refusal(*own)
    write_files(tmp_path, {"runs/comparison.json": json.dumps([[str(encoder), "00000000"]])})
    assert "has other weights" in refusal(*own)


@pytest.mark.slow
def test_the_mlm_loss_of_a_text_is_what_a_run_would_hold_out(encoder, corpus_file, tmp_path):
    settings = {"init": encoder, "data.train": corpus_file, "data.eval": corpus_file, "train.seq_len": 64}
    settings |= {"data.keep_overlap": True}
    succeeds("train", "--config=continue", f"--workdir={tmp_path}", *flags(settings | {"train.steps": 1}))
    for model, line in zip((encoder, f"{tmp_path}@1"), read_metrics(tmp_path), strict=True):
        found = json.loads(
            succeeds("evaluate", "--task=mlm", f"--model={model}", f"--data={corpus_file}", "--json").out
        )
        assert found["mlm_loss"] == pytest.approx(line["eval/mlm_loss"], abs=1e-5)
        assert found["intervals"]["mlm_loss"][0] < found["mlm_loss"] < found["intervals"]["mlm_loss"][1]
    assert "pass --task=mlm" in refusal("evaluate", f"--model={encoder}", f"--data={corpus_file}")
    succeeds("prepare", f"--input={corpus_file}", f"--tokenizer={tmp_path}@1", f"--output={tmp_path / 'store'}")
    assert "Leave out one" in refusal("export", f"--model={tmp_path}@1", "--step=2", f"--output={tmp_path / 'hf'}")
