"""A training step of jbert and of Transformers in three set-ups, in turn: the same model, batch and dropout."""

import argparse
import contextlib
import statistics
import sys
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.common import make_run, report
from benchmarks.contestants import AS_IT_COMES, AT_MASKS, COMPILED, Contestant
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.distributed.hardware import GIB
from jbert.runs.run import Run
from jbert.types import TEXT, Batch, Tokens


class Case(NamedTuple):
    config: str
    rows: int
    seq_len: int
    over_fastest: float  # jbert's target on full rows
    over_stock: float | None = None  # and on sentence pairs
    steps_in_a_round: int = 1


CASES = {
    "tiny": Case("tiny", 32, 128, 1.3, steps_in_a_round=4),
    "base-128": Case("base", 8, 128, 1.0, 1.3),
    "base-512": Case("base", 2, 512, 1.2, 1.5),
    "large": Case("large", 16, 512, 1.3, steps_in_a_round=10),
}


def batches_at(run: Run, step: int) -> tuple[Batch, Batch]:
    """jbert's batch, which its step masks, and the same with those masks, for the peer."""
    ((stage, read, _),) = run.dataset.stage_data
    plain = read(stage.rows(step))
    return plain, jax.device_get(run.task.prepare(plain, run.trainer.keys(step)[0]))


def one_pair_to_a_row(batch: Batch) -> Batch:
    """Padded to the longest, as Transformers' collator leaves them."""
    rows, slots = np.nonzero(
        np.arange(batch.targets["nsp"].shape[1]) < batch.tokens.segment_ids.max(axis=1, keepdims=True)
    )
    starts, lengths = (
        batch.target_positions["nsp"][rows, slots, None],
        (slots + 1 == batch.tokens.segment_ids[rows].T).sum(0),
    )
    real = np.arange(lengths.max()) < lengths[:, None]
    ids, type_ids = (own[rows[:, None], (starts + np.arange(lengths.max())) * real] * real for own in batch.tokens[:2])
    places = batch.target_positions["mlm"][rows] - starts
    is_own = (places >= 0) & (places < lengths[:, None])
    return Batch(
        {TEXT: Tokens(ids, type_ids, np.arange(lengths.max()) * real, real)},
        target_positions={"mlm": places * is_own},
        targets={"mlm": batch.targets["mlm"][rows], "nsp": batch.targets["nsp"][rows, slots, None]},
        weights={"mlm": batch.weights["mlm"][rows] * is_own},
    )


def spread(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f})"


def on_full_rows(case: Case, run: Run, field: dict[str, Contestant], rounds: int) -> bool:
    """One batch throughout, so that nothing is compiled twice. The peer takes each of its rows as one sequence."""
    plain, masked = batches_at(run, 0)
    inputs = {name: plain if name == "jbert" else masked for name in field}
    first = {name: contestant.seconds_for(inputs[name]) for name, contestant in field.items()}
    tokens, speeds = np.count_nonzero(plain.tokens.segment_ids), {name: [] for name in field}
    for _ in range(rounds):
        for name, contestant in field.items():
            seconds = [contestant.seconds_for(inputs[name]) for _ in range(case.steps_in_a_round)]
            speeds[name].append(tokens / statistics.mean(seconds))
    ceilings = [field[name].ceiling() for name in ("jbert", AS_IT_COMES)]
    report("a large matrix product in XLA, and in PyTorch", ", ".join(f"{own / 1e9:,.0f} GFLOP/s" for own in ceilings))
    medians = {name: statistics.median(found) for name, found in speeds.items()}
    for name, speed in medians.items():
        share = speed * run.task.flops_per_token(case.seq_len) / max(ceilings)
        costs = f"{field[name].peak_bytes() / GIB:.1f} GiB, {max(first[name] - tokens / speed, 0):.0f} s to start"
        report(name, f"{spread(speeds[name])}, {share:.0%} of the ceiling, {costs}")
    ratio = medians.pop("jbert") / max(medians.values())
    return report("jbert over the fastest", f"{ratio:.2f}", str(case.over_fastest), ratio >= case.over_fastest)


def on_pairs(run: Run, field: dict[str, Contestant], rounds: int, target: float) -> bool:
    tokens, positions, ours, theirs = [], [], [], []
    for step in range(1, rounds + 1):
        plain, masked = batches_at(run, step)
        padded = one_pair_to_a_row(masked)
        tokens.append(np.count_nonzero(plain.tokens.segment_ids))
        positions.append(padded.tokens.ids.size)
        ours.append(field["jbert"].seconds_for(plain))
        theirs.append(field[AS_IT_COMES].seconds_for(padded))
    report("sentence pairs, packed: jbert", spread(list(np.divide(tokens, ours))))
    padding = 1 - sum(tokens) / sum(positions)
    report(f"sentence pairs, {padding:.0%} padding: {AS_IT_COMES}", spread(list(np.divide(tokens, theirs))))
    ratio = sum(theirs) / sum(ours)
    return report("jbert over it, on all those batches", f"{ratio:.2f}", str(target), ratio >= target)


def measure(case: Case, corpus: str, rounds: int, on_gpu: bool) -> list[bool]:
    settings = {"data.train": corpus, "data.tokenizer": PUBLISHED_VOCABULARY, "optimizer.name": "adamw"}
    settings |= {"train.batch_size": case.rows, "train.seq_len": case.seq_len, "train.long_fraction": 0}
    run = make_run(case.config, settings)
    print(f"\n{case.config}, {case.rows} x {case.seq_len}")
    with contextlib.ExitStack() as stack:
        names = ["jbert", AS_IT_COMES, AT_MASKS, COMPILED]
        field = {
            name: stack.enter_context(Contestant(name, run.config, run.task.tokenizer.size, on_gpu)) for name in names
        }
        held = [on_full_rows(case, run, field, rounds)]
        return [*held, on_pairs(run, field, 2 * rounds, case.over_stock)] if case.over_stock else held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--gpu", action="store_true", help="run all on the first GPU, in bfloat16")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: `large` on a GPU, else the others")
    parser.add_argument("--rounds", type=int, default=4)
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # this process only makes the batches
    names = flags.cases or [name for name in CASES if (name == "large") == flags.gpu]
    held = [holds for name in names for holds in measure(CASES[name], flags.corpus, flags.rounds, flags.gpu)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
