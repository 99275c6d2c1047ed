"""What the benchmarks share."""

from typing import Any

from jbert.api.corpora import choose_tokenizer, find_inputs, open_corpora
from jbert.api.run import Run, assemble, checked_mesh
from jbert.config.loading import read_config


def make_run(config_name: str, overrides: dict[str, Any]) -> Run:
    config = read_config(config_name, overrides)
    inputs = find_inputs(config)
    return assemble(config, open_corpora(config, inputs, choose_tokenizer(config, inputs)), checked_mesh(config))


def report(label: str, figure: str, target: str = "", holds: bool = True) -> bool:
    verdict = f"  (target: {target}; {'holds' if holds else 'MISSED'})" if target else ""
    print(f"{label:<58}{figure}{verdict}", flush=True)
    return holds
