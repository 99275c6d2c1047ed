"""Exports where they are used: in Transformers 4.57 and 5, and in sentence-transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
import uv
from sentence_transformers import CrossEncoder, SentenceTransformer

from jbert import load
from jbert.config.loading import read_config, shipped_names
from jbert.export import trials
from jbert.export.folder import export
from jbert.families import FAMILIES
from jbert.loading.derived import student_of
from jbert.loading.sources import load_weights
from jbert.loading.weights import Weights
from jbert.runs.resolve import with_task
from jbert.storage.files import read_json, write_json
from jbert.tasks import task_of
from jbert.tasks.base.task import Setup
from jbert.tokenizer.learning import learn_tokenizer
from tests.support.embedders import publish_embedder
from tests.support.helpers import prose, refusal, succeeds
from tests.support.models import random_params
from tests.support.published import publish

# Only these must differ from what is installed, so both versions share one PyTorch.
VERSION_4 = ["transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"]
TEXTS = ["The cat sees the dog.", "A Zebra's café,  at 10:45?"]
PAIRS = [("the cat", "The dog sees the river. " * 12), ("the river", "The doctor paints.")]
IDENTITY = "torch.nn.modules.linear.Identity"

IN_VERSION_4 = """
import json, pathlib, sys
import numpy as np, pytest, transformers
from jbert.export.trials import in_transformers

assert transformers.__version__ == "4.57.6"
for folder in map(pathlib.Path, sys.argv[2:]):
    try:
        np.savez(folder / "outputs.npz", **in_transformers(folder, dict(np.load(folder / "inputs.npz")))[1])
        result = transformers.AutoTokenizer.from_pretrained(folder)(json.loads(sys.argv[1]))["input_ids"]
    except ModuleNotFoundError:  # by which the trial says that it needs Transformers 5
        with pytest.raises(ValueError) as raised:
            transformers.AutoModel.from_pretrained(folder)
        result = str(raised.value)
    (folder / "result.json").write_text(json.dumps(result))
"""


def untrained(name, settings):
    """A shipped config's model, with random weights and a vocabulary of its kind."""
    config = read_config(name, {"vocab.size": 300} | settings)
    config, passages = with_task(config, config.model), [line for story in prose(20) for line in story]
    tokenizer = learn_tokenizer(passages, config.vocab).with_template(config.template)
    tokenizer = task_of(config).checked_tokenizer(config, tokenizer)
    task = task_of(config).from_config(config, Setup(config.model.architecture, tokenizer, config.train.seq_len))
    params = jax.tree.map(lambda value: value / 2 if value.ndim > 1 else value, random_params(task))
    network, params = next(iter(task.parts(params).values()))
    return Weights(name, network, params, tokenizer, config.finetune, config.train.seq_len)


@pytest.mark.slow
def test_every_miniature_is_the_same_model_in_both_versions_or_is_refused_by_the_older(tmp_path, caplog):
    install = [uv.find_uv_bin(), "pip", "install", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", tmp_path / "site", *VERSION_4], check=True)
    names = [name for name in shipped_names() if name.startswith("mini/") and name != "mini/distilbert"]
    models = {name.removeprefix("mini/"): untrained(name, {}) for name in [*names, "fast_tiny", "laptop"]}
    models["fast"] = untrained("fast", {"model.hidden": 32, "model.layers": 6})
    models["lower_half"] = untrained("fast_tiny", {"model.windows": "by_size"})
    models["scaled_t5"] = untrained("mini/t5", {"model.scale_output": True})
    publish(tmp_path / "teacher", "BertForMaskedLM")
    models["distilbert"] = student_of(load_weights(tmp_path / "teacher"), None)
    refused = {"lower_half", "scaled_t5"}

    for name, weights in models.items():
        caplog.clear()
        export(weights, tmp_path / name, "hf")
        assert "In Transformers 5" in caplog.text
        assert ("needs Transformers 5" in caplog.text) == (name in refused)
        np.savez(tmp_path / name / "inputs.npz", **trials.inputs_for(weights))
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(__file__).parents[2])])
    command = [sys.executable, "-c", IN_VERSION_4, json.dumps(TEXTS), *(tmp_path / name for name in models)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)

    for name, weights in models.items():
        folder, ids = tmp_path / name, [weights.tokenizer.encode(text) for text in TEXTS]
        assert transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"] == ids, name
        if name in refused:
            assert "needs transformers>=5" in read_json(folder / "result.json"), name
            continue
        assert read_json(folder / "result.json") == ids, name
        error, _ = trials.compare(weights, dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "outputs.npz")))
        assert error <= 1e-4, name

    lower_half = tmp_path / "lower_half"
    assert load(lower_half).module.architecture.layer_windows == [4, 0]
    SentenceTransformer(str(lower_half), device="cpu").save(str(tmp_path / "saved_again"))
    assert read_json(tmp_path / "saved_again" / "config.json")["pruned_heads"]


@pytest.mark.parametrize(
    ("windows", "period"),
    [("0", 1), ("0,8,8", 3), ("0,8,8,8,8,8", 6), ("8", None), ("8,8,8,0,0,0", None), ("0,8,0,0,8,0", None)],
)
def test_the_older_key_for_modernberts_layers_is_true_or_unusable(windows, period):
    architecture = read_config("mini/modernbert", {"model.layers": 6, "model.windows": windows}).model.architecture
    assert FAMILIES["modernbert"].write_config(architecture)["global_attn_every_n_layers"] == period
    assert bool(FAMILIES["modernbert"].lacking_in_4(architecture)) == (period is None)


@pytest.mark.parametrize("kept_in", ["config.json", "its own files", "nothing"])
def test_a_published_cross_encoder_keeps_its_scores_and_its_length_limit(kept_in, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    activation = {"sbert_ce_default_activation_function": IDENTITY} if kept_in == "config.json" else {}
    publish(source, "BertForSequenceClassification", num_labels=1, **activation)
    if kept_in == "its own files":
        CrossEncoder(str(source), activation_fn=torch.nn.Tanh(), max_length=20).save(str(source := tmp_path / "saved"))
    else:
        write_json(
            source / "tokenizer_config.json", read_json(source / "tokenizer_config.json") | {"model_max_length": 20}
        )
    assert load_weights(source).seq_len == 20
    succeeds("export", f"--model={source}", f"--output={output}")
    before, after = (CrossEncoder(str(folder), device="cpu") for folder in (source, output))
    assert after.max_seq_length == 20
    np.testing.assert_allclose(after.predict(PAIRS), before.predict(PAIRS), atol=1e-6)
    scores = [transformers.pipeline("text-classification", str(folder))("the cat") for folder in (source, output)]
    assert scores[0] == scores[1]


def test_a_reranker_that_jbert_trained_gives_its_scores_in_a_cross_encoder(tmp_path):
    publish(tmp_path / "in", "BertForSequenceClassification", num_labels=1)
    export(
        load_weights(tmp_path / "in")._replace(published={}, seq_len=20, inputs={"pairs": True}), tmp_path / "out", "hf"
    )
    expected = [row["number"] for row in load(tmp_path / "out").predict(PAIRS)]
    np.testing.assert_allclose(CrossEncoder(str(tmp_path / "out"), device="cpu").predict(PAIRS), expected, atol=1e-5)


def test_settings_that_only_other_software_reads_are_kept(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    publish(source, "GPT2LMHeadModel")
    kept = {
        "config.json": {"task_specific_params": {"text-generation": {"max_length": 50}}},
        "generation_config.json": {"num_return_sequences": 2, "do_sample": True},
        "tokenizer_config.json": {"padding_side": "left", "model_max_length": 20},
    }
    for name, settings in kept.items():
        write_json(source / name, read_json(source / name) | settings | {"transformers_version": "4.4.2"})
    succeeds("export", f"--model={source}", f"--output={output}")
    for name, settings in kept.items():
        assert settings.items() <= read_json(output / name).items()
        assert "transformers_version" not in read_json(output / name)


def test_an_embedding_models_tokenizer_cuts_where_the_model_does(tmp_path):
    publish_embedder(source := tmp_path / "in")
    write_json(source / "sentence_bert_config.json", {"max_seq_length": 20})
    succeeds("export", f"--model={source}", f"--output={tmp_path / 'out'}")
    assert (
        len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(PAIRS[0][1], truncation=True).input_ids) == 20
    )

    write_json(source / "1_Pooling" / "config.json", {"pooling_mode": "median"})
    arguments = "export", f"--model={source}", f"--output={tmp_path / 'encoder'}"
    assert "delete modules.json" in refusal(*arguments)
    (source / "modules.json").unlink()
    succeeds(*arguments)
