"""Values that follow a model's width and depth."""

import copy
import json
import pickle

import pytest

import jbert
from jbert.config.convert import to_config
from jbert.config.loading import dotted, read_config
from jbert.config.sizing import by_size
from jbert.errors import UserError
from jbert.runs.budget import SHAPES


def sized_values(config):
    return {key: getattr(getattr(config, key.split(".")[0]), key.split(".")[1]) for key in by_size(64, 1)}


def fast_by_size(width, depth):
    return by_size(width, depth) | {"model.windows": (0, 16, 16, 16)}


@pytest.mark.parametrize(
    ("width", "depth", "expected"),
    [
        (128, 2, (2, 192, 0.088, (4, 0), 2_048, 0.0094, 32, 64, 128, 16)),
        (384, 6, (6, 576, 0.051, (8, 8, 8, 0, 0, 0), 8_192, 0.0031, 64, 256, 256, 64)),
        (768, 22, (12, 1_152, 0.036, (16,) * 11 + (0,) * 11, 32_768, 0.0012, 128, 2_048, 512, 512)),
    ],
)
def test_the_rules_stay_as_they_are_since_runs_resume_by_them(width, depth, expected):
    config = read_config("fast", {"model.hidden": str(width), "model.layers": str(depth), "model.windows": "by_size"})
    assert tuple(sized_values(config).values()) == expected


def test_every_even_width_and_every_depth_make_a_model():
    for width, depth in [*SHAPES, *((width, 1 + width % 7) for width in range(8, 1_100, 14))]:
        model = read_config("fast", {"model.hidden": width, "model.layers": depth}).model.architecture
        assert (model.hidden, model.layers, width // model.heads % 2) == (width, depth, 0)


def test_fast_tiny_is_fast_with_another_size_and_length():
    tiny = read_config("fast_tiny", {})
    settings = {"model.hidden": 128, "model.layers": 2, "train.steps": tiny.train.steps}
    settings |= {f"train.{key}": getattr(tiny.train, key) for key in ("log_every", "eval_every", "save_every")}
    settings |= {"train.eval_batches": tiny.train.eval_batches, "data.train": "builtin:python-docs"}
    assert read_config("fast", settings) == tiny


def test_a_loaded_config_follows_its_size_until_a_value_is_set():
    config = jbert.load_config("fast")
    assert config.model.heads == 12
    config.model.update(hidden=128, layers=2)
    assert sized_values(config) == fast_by_size(128, 2)
    config.optimizer.learning_rate *= 2
    other = copy.deepcopy(config)
    assert pickle.loads(pickle.dumps(config)) == config
    other.model.hidden = 256
    assert (other.model.heads, other.optimizer.learning_rate, config.model.heads) == (4, 0.0188, 2)
    assert json.loads(json.dumps(other.to_dict()))["model"]["heads"] == 4
    resized = to_config(dotted(other) | {"model.hidden": 512})
    assert (resized.model.heads, resized.optimizer.learning_rate) == (8, 0.0188)


def test_a_section_taken_into_another_config_keeps_its_values():
    config = jbert.load_config("tiny")
    config.optimizer = jbert.load_config("fast").optimizer
    assert to_config(dotted(config)).optimizer.learning_rate == 0.0012


def test_a_user_s_file_that_builds_on_fast_follows_a_flag(tmp_path):
    (mine := tmp_path / "mine.py").write_text("import jbert\ndef get_config():\n    return jbert.load_config('fast')\n")
    assert sized_values(read_config(str(mine), {"model.hidden": "256"})) == fast_by_size(256, 22)


def test_any_config_can_ask_for_a_rule_and_only_where_there_is_one():
    assert read_config("tiny", {"train.batch_size": "by_size"}).train.batch_size == 64
    with pytest.raises(UserError, match=r"train\.steps"):
        read_config("tiny", {"train.steps": "by_size"})


@pytest.mark.parametrize(
    ("overrides", "long_rows"),
    [
        ({"train.batch_size": 8}, (16, 128)),
        ({"train.batch_size": 200}, (64, 128)),
        ({"train.seq_len": 256}, (64, 256)),
        ({"train.seq_len": 64, "model.max_positions": 64}, (64, 64)),
        ({"train.batch_size": 256, "train.long_seq_len": 256}, (32, 256)),
    ],
)
def test_the_long_stage_keeps_up_with_the_user_s_own_rows(overrides, long_rows):
    train = read_config("fast_tiny", overrides).train
    assert (train.long_batch_size, train.long_seq_len) == long_rows
