import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from jbert.tasks.mlm import Mlm
from jbert.training.checkpoints import Checkpoints
from jbert.training.records import read_metrics
from jbert.training.workdir import Workdir
from jbert.types import TEXT, Batch, Tokens
from tests.support.helpers import jbert, prose, refusal
from tests.support.models import setup_of


def assert_transformers_agrees(workdir, output, model_class):
    model, loading = model_class.from_pretrained(output, output_loading_info=True)
    assert not any(loading.values())
    assert model.config.architectures == [type(model).__name__]
    pairs = ["The cat sees the dog.", "The river."], ["The doctor paints the window.", "The end."]
    inputs = transformers.AutoTokenizer.from_pretrained(output)(*pairs, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = list(model(**inputs).values())

    run = Workdir(workdir)
    task = Mlm(run.config().pretrain, setup_of(run.config().model.architecture, run.tokenizer()))
    with Checkpoints(run.checkpoints) as checkpoints:
        params = checkpoints.restore_params(checkpoints.steps()[-1])
    assert np.abs(params["mlm"]["bias"]).max() > 1e-3
    ids, types, real = (inputs[name].numpy() for name in ("input_ids", "token_type_ids", "attention_mask"))
    assert not real.all()
    assert ids[0].tolist() == run.tokenizer().encode(pairs[0][0], pairs[1][0])
    positions = np.indices(ids.shape)[1]
    target_positions = {"mlm": positions} | ({"nsp": positions[:, :1]} if "nsp" in params else {})
    logits = jax.jit(task.logits)(params, Batch({TEXT: Tokens(ids, types, positions, real)}, target_positions, {}, {}))
    np.testing.assert_allclose(logits["mlm"][real > 0], expected[0].numpy()[real > 0], atol=1e-4)
    if "nsp" in params:
        np.testing.assert_allclose(logits["nsp"][:, 0], expected[1], atol=1e-4)


def test_transformers_loads_an_export_and_gives_the_same_logits(finished_run, tmp_path):
    assert "Exported step 20" in jbert("export", f"--model={finished_run[0]}", f"--output={tmp_path / 'hf'}").out
    assert_transformers_agrees(finished_run[0], tmp_path / "hf", transformers.AutoModelForPreTraining)


def test_an_earlier_step_can_be_exported(finished_run, tmp_path):
    biases = []
    for step in (14, 20):
        jbert("export", f"--model={finished_run[0]}", f"--output={tmp_path / str(step)}", f"--step={step}")
        biases.append(safetensors.numpy.load_file(tmp_path / str(step) / "model.safetensors")["cls.predictions.bias"])
    assert not np.array_equal(*biases)


def test_mistakes_are_refused_and_nothing_is_written(finished_run, tmp_path):
    model, output = f"--model={finished_run[0]}", f"--output={tmp_path / 'hf'}"
    assert "Choose from: 14, 16, 20" in refusal("export", model, output, "--step=3")
    assert "not a work directory" in refusal("export", f"--model={tmp_path}", output)
    assert not list(tmp_path.iterdir())
    (tmp_path / "config.json").write_text("mine")
    assert "is not empty" in refusal("export", model, f"--output={tmp_path}")
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.slow
def test_a_mix_with_sentencepiece_whole_words_lamb_and_mlm_alone(small_flags, corpus_file, tmp_path):
    (tmp_path / "one_story.txt").write_text("\n".join(sentence for story in prose(20, 1) for sentence in story))
    settings = [
        f"data.train={corpus_file},{tmp_path / 'one_story.txt'}",
        "data.weights=3,1",
        "vocab.kind=sentencepiece",
        "vocab.cased=true",
        "pretrain.nsp=false",
        "pretrain.whole_word=true",
        "optimizer.name=lamb",
        "train.long_fraction=0",
        "train.micro_batches=2",
        "model.scan=true",
        "mesh.fsdp=2",
    ]
    outcome = jbert("train", *small_flags, f"--workdir={tmp_path / 'run'}", *(f"--config.{flag}" for flag in settings))
    assert outcome.status == 0, outcome.err
    last = read_metrics(tmp_path / "run")[-1]
    assert not any("nsp" in name for name in last)
    mixed = 0.75 * last["eval/stories/mlm_loss"] + 0.25 * last["eval/one_story/mlm_loss"]
    assert last["eval/mlm_loss"] == pytest.approx(mixed)
    assert jbert("export", f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'hf'}").status == 0
    assert_transformers_agrees(tmp_path / "run", tmp_path / "hf", transformers.AutoModelForMaskedLM)
