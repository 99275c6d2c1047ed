import dataclasses
import re

import pytest

import jbert
from jbert.config.loading import read_config


def test_base_and_large_are_the_published_recipe():
    base, large = read_config("base", {}), read_config("large", {})
    assert (base.model.layers, base.model.hidden, base.model.heads, base.model.inner_size) == (12, 768, 12, 3072)
    assert (large.model.layers, large.model.hidden, large.model.heads, large.model.inner_size) == (24, 1024, 16, 4096)
    assert dataclasses.replace(large, model=base.model) == base
    assert (base.optimizer.name, base.data.tokenizer) == ("adamw_uncorrected", "google-bert/bert-base-uncased")


def test_flags_are_converted_to_their_types():
    flags = {"train.steps": "1e3", "pretrain.nsp": "False", "data.train": "a, b", "data.weights": "3,1"}
    config = read_config("base", flags | {"data.tokenizer": "None", "model.dropout": "0"})
    assert (config.train.steps, config.pretrain.nsp, config.model.dropout) == (1000, False, 0.0)
    assert (config.data.train, config.data.weights, config.data.tokenizer) == (("a", "b"), (3.0, 1.0), None)


def test_an_existing_path_keeps_its_comma(tmp_path):
    (path := tmp_path / "War, and Peace.txt").touch()
    assert read_config("base", {"data.train": str(path)}).data.train == (str(path),)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"train.seq_len": "513"}, "Set train.seq_len=512"),
        ({"model.max_positions": "128"}, "Set train.long_seq_len=128"),
        ({"model.heads": "7"}, "Try model.heads=6"),
        ({"train.steps": "1.5"}, "whole number"),
        ({"train.steps": "0"}, "at least 1"),
        ({"model.dropout": "1"}, "below 1"),
        ({"optimizer.learning_rate": "nan"}, "cannot be nan"),
        ({"optimizer.name": "sgd"}, "adamw, adamw_uncorrected, stable_adamw"),
        ({"pretrain.unigram_bias": "true", "model.biases": "norm"}, "add `vocabulary` to model.biases"),
        ({"pretrain.nsp": "maybe"}, "true or false"),
        ({"data.train": "a,b", "data.weights": "1"}, "one weight for each corpus"),
    ],
)
def test_bad_values_are_refused_with_a_good_one(overrides, expected):
    with pytest.raises(jbert.UserError, match=re.escape(expected)):
        read_config("base", overrides)


def config_file(folder, line):
    text = f"import jbert\ndef get_config():\n    config = jbert.load_config('tiny')\n    {line}\n    return config\n"
    (folder / "mine.py").write_text(text)
    return str(folder / "mine.py")


def test_a_users_config_builds_on_a_shipped_one(tmp_path):
    config = read_config(config_file(tmp_path, "config.data.train = 'notes'; config.seed = 3"), {})
    assert (config.data.train, config.seed, config.model.hidden) == (("notes",), 3, 128)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("config.train.stpes = 5", "Did you mean train.steps"), ("1 / 0", "line 4: ZeroDiv"), ("return", "must define")],
)
def test_mistakes_in_a_config_file_are_named(tmp_path, line, expected):
    with pytest.raises(jbert.UserError, match=expected):
        read_config(config_file(tmp_path, line), {})


def test_a_missing_config_lists_the_shipped_ones():
    with pytest.raises(jbert.UserError, match=r"albert, base, continue, .* finetune/choice"):
        jbert.load_config("huge")
