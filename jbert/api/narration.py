"""What a run says about itself on standard error."""

import logging
from pathlib import Path

import jax

from jbert import sharding
from jbert.api.devices import idle_chips_warning
from jbert.api.run import Run
from jbert.config import Config, MeshConfig
from jbert.families import family_of
from jbert.progress import Progress, table
from jbert.training.loop import Report
from jbert.training.records import Line

log = logging.getLogger(__name__)

_PLATEAU_STEPS = 1_000  # the published recipe needs some hundreds of steps to pass the unigram loss
_PLATEAU_MARGIN = 0.02
_OTHER_TERMS = {"nsp": "NSP", "sop": "SOP", "rtd": "detection", "soft": "soft-target", "cosine": "cosine"}


def summarize(run: Run, workdir: Path, step: int) -> None:
    config, model, compiler = run.config, run.network.config, run.compiler
    phases = [stage.phase for stage in run.stages]
    sizes = {
        name: sum(leaf.size for leaf in jax.tree.leaves(part)) for name, part in run.trainer.state_shapes.params.items()
    }
    chosen = ", chosen for this model" if config.mesh == MeshConfig() and run.trainer.mesh.size > 1 else ""
    state = "already finished" if step == config.train.steps else f"resuming from step {step:,}" if step else "new run"
    name = family_of(config.model).model_type + (f" from {config.source}" if config.source else "")
    rows = [
        (
            "model",
            f"{name}, {model.layers} layers of {model.hidden}, {model.heads} heads",
        ),
        ("parameters", f"{sum(sizes.values()):,} ({sizes['encoder']:,} without the heads)"),
        ("vocabulary", str(run.tokenizer)),
        ("devices", sharding.describe(run.trainer.mesh) + chosen),
        *by_length("compute", {phase.seq_len: f"{compiler.precision}, {compiler.expected(phase)}" for phase in phases}),
        *by_length("attention", {phase.seq_len: compiler.kernels[phase].account for phase in phases}),
        ("optimizer", f"{config.optimizer.name}, peak learning rate {config.optimizer.learning_rate:g}"),
        *run.summary,
        ("workdir", f"{workdir} ({state})"),
    ]
    log.info(table(rows) + "\n")
    # Fine-tuning on one chip is short, and its batch is not worth changing.
    is_worth_saying = run.trainer.mesh.size > 1 or not config.finetune.task
    if is_worth_saying and (warning := idle_chips_warning(run.trainer.mesh, phases)):
        log.warning(warning)


def by_length(label: str, texts: dict[int, str]) -> list[tuple[str, str]]:
    """One row of a table, or one for each length if their texts differ."""
    if len(set(texts.values())) == 1:
        return [(label, next(iter(texts.values())))]
    return [(label, f"at length {length}: {text}") for length, text in texts.items()]


def held_out_figures(line: Line) -> str:
    if "eval/mlm_loss" not in line:
        return ", ".join(f"{name.removeprefix('eval/')} {line[name]:.4f}" for name in line if name.startswith("eval/"))

    def figure(name: str, style: str) -> str:
        value = line.get(f"eval/{name}")
        return "none" if value is None else format(value, style)

    text = f"MLM loss {figure('mlm_loss', '.3f')} (unigram {figure('unigram_loss', '.3f')}), "
    text += f"accuracy {figure('mlm_accuracy', '.1%')}"
    for term, title in _OTHER_TERMS.items():
        if f"eval/{term}_loss" in line:
            text += f"; {title} loss {figure(f'{term}_loss', '.3f')}"
        if f"eval/{term}_accuracy" in line:
            text += f", accuracy {figure(f'{term}_accuracy', '.1%')}"
    corpora = [name.split("/")[1] for name in line if name.count("/") == 2 and name.endswith("/mlm_loss")]
    return text + "".join(f"; {name} {figure(f'{name}/mlm_loss', '.3f')}" for name in corpora)


class Narrator:
    def __init__(self, config: Config, progress: Progress) -> None:
        self._steps, self._progress = config.train.last_step, progress
        self._patience = min(max(_PLATEAU_STEPS, config.optimizer.warmup_fraction * self._steps), self._steps)
        self._loss = self._speed = self._load = ""
        self._skipped = 0
        self._warned_of_plateau = False

    def tell(self, report: Report) -> None:
        line = report.line or {}
        if report.step:
            self._show_progress(report, line)
        if line.get("skipped_updates", 0) > self._skipped:
            self._skipped = line["skipped_updates"]
            log.warning(f"{self._skipped:,} update(s) skipped so far because the gradient was not finite.")
        if any(name.startswith("eval/") for name in line):
            log.info(f"Held out at step {report.step:,}: {held_out_figures(line)}")
        if "eval/mlm_loss" in line:
            self._watch_for_plateau(report.step, line)

    def _show_progress(self, report: Report, line: Line) -> None:
        if line:
            self._loss = f"  loss {line['loss']:.3f}"
            self._load = f"  MFU {line['mfu']:.0%}" if "mfu" in line else f"  {line['teraflops']:.2g} TFLOP/s"
            self._load += f"  {line['peak_memory_gib']:.1f} GiB  input wait {line['input_wait']:.0%}"
        if report.tokens_per_second:  # unknown until a step since the last line has finished
            self._speed = f"  {report.tokens_per_second:,.0f} tokens/s"
        detail = f"step {report.step:,}/{self._steps:,}{self._loss}{self._speed}{self._load}"
        self._progress.advance(1, detail, as_line=bool(line))

    def _watch_for_plateau(self, step: int, line: Line) -> None:
        stuck = line["eval/mlm_loss"] > line["eval/unigram_loss"] - _PLATEAU_MARGIN
        if stuck and step >= self._patience and not self._warned_of_plateau:
            self._warned_of_plateau = True
            log.warning(
                f"After {step:,} steps the held-out loss is not clearly under the unigram loss, so the model knows "
                "little more than how common each piece is. Try more train.steps; if it stays there, a lower "
                "optimizer.learning_rate, a longer optimizer.warmup_fraction or a larger train.batch_size."
            )
