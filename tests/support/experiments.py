"""Rows, a config and the manual's own task, for short runs of `jbert.fit`."""

import itertools

import jbert
from tests.support.helpers import NOUNS, VERBS
from tests.support.pages import ROOT, blocks_of

ROWS = [
    {"text": f"The {animal} {verb} the {thing}.", "label": animal, "stars": {"cat": 1, "dog": 4}[animal]}
    for thing, verb, animal in itertools.product(NOUNS[2:], VERBS[:2], NOUNS[:2])
]
TRAIN, HELD_OUT = ROWS[:32], ROWS[32:]
TAGGED = [{"words": row["text"][:-1].split(), "tags": ["O", "B-ANIMAL", "O", "O", "B-THING"]} for row in ROWS]


def short_config(name="classify", **settings):
    config = jbert.load_config(f"finetune/{name}")
    config.train.update(steps=6, batch_size=8, seq_len=32, log_every=1, eval_every=2, keep_checkpoints=9)
    config.optimizer.learning_rate = 0.01
    config.update_from_flattened_dict(settings)
    return config


def task_from_the_manual():
    (code,) = (block.code for block in blocks_of(ROOT / "docs" / "research.md") if "class Ordinal" in block.code)
    exec(code, names := {})
    return names["Ordinal"]


def stop_at(step):
    return lambda line: line["step"] == step
