"""GPT-2 beside Transformers, CTRL's attribution, and what a Reformer's step costs."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

import jbert
from benchmarks.common import make_run, novels, report, run_parts
from jbert.config import FieldConfig
from jbert.config.loading import read_config_file
from jbert.data.sources.find import find_files
from jbert.distributed import memory
from jbert.distributed.mesh import place
from jbert.evaluation.language_scores import text_perplexity
from jbert.inference.placed import PlacedModel
from jbert.loading.sources import load_weights
from jbert.runs.fit import fit
from jbert.runs.run import Run

GPT2 = "openai-community/gpt2"
_NEW_TOKENS, _PASSAGE_TOKENS = 64, 64


def in_turns(contestants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each one's median seconds, after a first call that compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[1:]) for name, own in seconds.items()}


def prompts_from(data: Path, count: int) -> list[str]:
    """The first 3 to 12 words of paragraphs."""
    lines = [line.split() for line in (data / "wikitext2/wiki.valid.raw").read_text().split("\n") if len(line) > 200]
    return [" ".join(words[: 3 + number % 10]) for number, words in enumerate(lines[:: len(lines) // count][:count])]


def their_generator() -> Callable[[list[str]], list[str]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>")

    def generate(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
        return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return generate


def same_text(flags: argparse.Namespace) -> list[bool]:
    prompts = prompts_from(flags.data, 50)
    pairs = zip(jbert.load(GPT2).generate(prompts, _NEW_TOKENS), their_generator()(prompts), strict=True)
    same = sum(ours == theirs for ours, theirs in pairs)
    return [report(f"prompts with the same {_NEW_TOKENS} greedy tokens", str(same), "50", same == 50)]


def generating(flags: argparse.Namespace) -> list[bool]:
    ours, theirs, held = jbert.load(GPT2), their_generator(), []
    for prompts in (prompts_from(flags.data, 16)[7:8], prompts_from(flags.data, 16)):
        runs = {
            "jbert": lambda own=prompts: ours.generate(own, _NEW_TOKENS),
            "Transformers": lambda own=prompts: theirs(own),
        }
        seconds = in_turns(runs, flags.rounds)
        for name, own in seconds.items():
            report(f"batch {len(prompts)}: {name}", f"{len(prompts) * _NEW_TOKENS / own:.1f} tokens/s")
        ratio = seconds["Transformers"] / seconds["jbert"]
        held.append(report("jbert over Transformers", f"{ratio:.2f}", "1.5", ratio >= 1.5))
    return held


def perplexity(flags: argparse.Namespace) -> list[bool]:
    """Windows that share one token, which is the cheapest way to score every token."""
    path, window = flags.data / "wikitext2/wiki.valid.raw", 1024
    ours = text_perplexity(PlacedModel(load_weights(GPT2)), find_files([str(path)]), FieldConfig(), window)
    for name, value in ours.items():
        report(name, f"{value:,.4f}".removesuffix(".0000"))
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(GPT2),
        transformers.AutoTokenizer.from_pretrained(GPT2),
    )
    ids, total = tokenizer(tokenizer.bos_token + path.read_text(), return_tensors="pt").input_ids, 0.0
    with torch.no_grad():
        for start in range(0, ids.shape[1] - 1, window - 1):
            part = ids[:, start : start + window]
            total += model(part, labels=part).loss.item() * (part.shape[1] - 1)
    theirs = math.exp(total / (ids.shape[1] - 1))
    return [
        report("Transformers' perplexity", f"{theirs:.4f}", "within 0.1%", abs(ours["perplexity"] / theirs - 1) < 1e-3)
    ]


def stepper(run: Run) -> tuple[Callable[[], None], jax.stages.Compiled]:
    """Takes the run's first step again at each call."""
    (stage,) = run.dataset.stage_data
    (step,) = run.compiler.compile_stages([stage])[0].values()
    trainer, states = step.trainer, [step.trainer.vectors.join(step.trainer.init())]
    inputs = place(trainer.mesh, stage.rows, stage.stage.rows(0)), trainer.stop_votes(False), trainer.frozen

    def take_step() -> None:
        states[0], _ = jax.block_until_ready(step.compiled(states[0], *inputs))

    return take_step, step.compiled


def training(flags: argparse.Namespace) -> list[bool]:
    """With dropout, clipping and AdamW on both sides. Transformers takes each row as one text, with no mask."""
    model, held = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    for rows, length in [(1, 1024), (8, 128)]:
        settings = {"data.train": flags.data / "wikitext2", "train.batch_size": rows, "train.seq_len": length}
        run = make_run("gpt2", settings)
        ids = torch.tensor(run.dataset.stage_data[0].rows(np.arange(rows)).tokens.ids).long()

        def their_step(ids: torch.Tensor = ids) -> None:
            model(ids, labels=ids, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        seconds = in_turns({"jbert": stepper(run)[0], "Transformers": their_step}, flags.rounds)
        report(f"a step of {rows} x {length}", ", ".join(f"{name} {own:.2f} s" for name, own in seconds.items()))
        ratio = seconds["Transformers"] / seconds["jbert"]
        held.append(report("jbert over Transformers", f"{ratio:.2f}", "1.2", ratio >= 1.2))
    return held


def attribution(flags: argparse.Namespace) -> list[bool]:
    """Each corpus's held-out documents, cut into passages. The two corpora count equally."""
    corpora = f"{flags.data}/wikipedia,{novels(flags.data, flags.results)}"
    run = fit(read_config_file("mini/ctrl", {"data.train": corpora}), flags.results / "ctrl").run
    model, shares = jbert.load(flags.results / "ctrl"), []
    for _, corpus, code in run.dataset.held_out_text:
        passages = corpus.ids[: len(corpus.ids) // _PASSAGE_TOKENS * _PASSAGE_TOKENS].reshape(-1, _PASSAGE_TOKENS)
        found = model.attribute([model.tokenizer.decode(ids) for ids in passages[:: -(-len(passages) // 1000)]])
        shares.append(np.mean([own["code"] == code for own in found]))
        report(f"{code}: {len(found)} passages of {_PASSAGE_TOKENS} tokens", f"{shares[-1]:.1%}")
    return [report("attributed rightly", f"{np.mean(shares):.1%}", "90%", bool(np.mean(shares) >= 0.9))]


def reformer(flags: argparse.Namespace) -> list[bool]:
    """The miniature on bytes, with a row a step and two buckets for each chunk."""

    def run_of(layers: int, length: int) -> Run:
        shape = {"layers": layers, "max_positions": 16_384, "axial_shape": (128, 128), "buckets": (8, length // 128)}
        settings = {
            "data.train": flags.data / "wikitext2",
            "vocab.size": 261,
            "train.batch_size": 1,
            "train.seq_len": length,
        }
        return make_run("mini/reformer", settings | {f"model.{key}": value for key, value in shape.items()})

    steps = {case: stepper(run_of(*case)) for case in [(2, 2048), (2, 16_384), (12, 2048), (12, 16_384)]}
    # What does not grow with the length is the weights, their gradients and the optimizer's state.
    activations = {}
    for layers in (2, 12):
        short, long = (memory.bytes_needed(steps[layers, length][1]) for length in (2048, 16_384))
        activations[layers] = (long - short) / (16_384 - 2048)
        report(
            f"{layers} layers at length 2,048 and 16,384",
            f"{short / 2**20:.0f} and {long / 2**20:.0f} MiB, {activations[layers]:,.0f} bytes a token",
        )
    seconds = in_turns({str(length): steps[2, length][0] for length in (2048, 16_384)}, flags.rounds)
    report("a step at those lengths", ", ".join(f"{own:.3f} s" for own in seconds.values()))
    deeper, longer = activations[12] / activations[2], seconds["16384"] / seconds["2048"]
    return [
        report("activation memory, 12 layers over 2", f"{deeper:.2f}", "1.3", deeper <= 1.3),
        report("time, length 16,384 over 2,048", f"{longer:.1f}", "12", longer <= 12),
    ]


if __name__ == "__main__":
    parts = same_text, perplexity, generating, training, attribution, reformer
    sys.exit(run_parts(argparse.ArgumentParser(description=__doc__), parts))
