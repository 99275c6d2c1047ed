"""Choose remat, scan and micro-batches for each phase: the fastest way to run its step that fits in memory."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jbert import sharding
from jbert.api import attention
from jbert.api.attention import KernelChoice
from jbert.config import Config, ModelConfig
from jbert.config.sections import Kernel, Remat
from jbert.errors import first_line
from jbert.hardware import GIB
from jbert.model import sizes
from jbert.training import memory
from jbert.training.loop import Stage, Step
from jbert.training.optimizer import make_optimizer, make_schedule
from jbert.training.phases import Phase, plan_phases
from jbert.training.step import Trainer
from jbert.types import Batch, Task

log = logging.getLogger(__name__)

# Down to so many tokens on each device, a micro-batch costs less than recomputing does.
_SMALLEST_MICRO_BATCH = {"cpu": 1024, "gpu": 4096, "tpu": 4096}
_USABLE_SHARE = 0.9  # of a device's memory; the rest is for the next batches, evaluation and fragmentation


class Compute(NamedTuple):
    """How a phase's step is run."""

    attention: Kernel
    scan: bool
    remat: Remat
    micro_batches: int

    def __str__(self) -> str:
        passes = f", {self.micro_batches} micro-batches" if self.micro_batches > 1 else ""
        return f"layers {'scanned' if self.scan else 'unrolled'}, remat {self.remat}{passes}"


class Attempt(NamedTuple):
    """The step as it was last compiled."""

    compute: Compute
    compiled: jax.stages.Compiled | None  # None if the compiler found no way to fit it


class StepCompiler:
    """Compiles a run's steps, for these devices or for those that `jbert plan` names."""

    def __init__(
        self,
        config: Config,
        make_task: Callable[[ModelConfig], Task],
        vocab_size: int,
        mesh: Mesh,
        capacity: int,
        kernels: Mapping[Phase, KernelChoice],
    ) -> None:
        self.kernels, self.capacity = kernels, capacity
        self._config, self._make_task, self._vocab_size, self._mesh = config, make_task, vocab_size, mesh
        self._platform = mesh.devices.flat[0].platform
        self.precision = config.model.precision or sharding.default_precision(self._platform)
        first = self.expected(next(iter(kernels)))
        schedule = make_schedule(config.optimizer, plan_phases(config.train))
        self.trainer = Trainer(
            self._task(first),
            make_optimizer(config.optimizer),
            schedule,
            mesh,
            config.train.micro_batches,
            config.seed,
            self.precision,
        )
        self._trainers = {first._replace(micro_batches=self.trainer.micro_batches): self.trainer}

    def expected(self, phase: Phase) -> Compute:
        """What should fit, by a formula. Compiling has the last word."""
        return self._first_to_fit(phase, self._candidates(phase, self.kernels[phase].ranked[0]), 1.0)

    def trainer_for(self, compute: Compute) -> Trainer:
        if compute not in self._trainers:
            self._trainers[compute] = self.trainer.variant(self._task(compute), compute.micro_batches)
        return self._trainers[compute]

    def compile_stages(self, stages: Sequence[Stage]) -> tuple[dict[Phase, Step], dict[int, Kernel]]:
        """Every phase's step, and each length's kernel. One that cannot run is found today, and not next month."""
        attempts: dict[tuple[int, int], Attempt] = {}
        steps = {}
        for phase, rows, _ in stages:
            if (shape := (phase.batch_size, phase.seq_len)) not in attempts:
                attempts[shape] = self.compile_phase(phase, rows(np.arange(1)))
            compute, compiled = attempts[shape]
            what = f"A step of {phase.batch_size:,} x {phase.seq_len}, with {compute},"
            steps[phase] = Step(self.trainer_for(compute), memory.require_fit(compiled, self.capacity, what))
        return steps, {seq_len: attempt.compute.attention for (_, seq_len), attempt in attempts.items()}

    def compile_phase(self, phase: Phase, row: Batch) -> Attempt:
        """With the first kernel that compiles. The result may not fit, if nothing does."""
        *fused, last = self.kernels[phase].ranked
        for kernel in fused:
            try:
                return self._compile_to_fit(phase, row, kernel)
            except Exception as failure:  # Pallas, cuDNN and XLA each have errors of their own
                if kernel == "xla":
                    raise
                log.warning(f"Going without {kernel} attention, as the step failed with it ({first_line(failure)}).")
        try:
            return self._compile_to_fit(phase, row, last)
        except Exception as failure:
            if last == "xla":
                raise
            raise attention.refusal(last, f"failed to compile ({first_line(failure)})") from failure

    def compile(self, compute: Compute, row: Batch, batch_size: int) -> jax.stages.Compiled | None:
        """The step, unless the compiler finds no way to fit it."""
        log.info(f"Compiling the step for batches of {batch_size:,} x {row.ids.shape[1]}.")
        try:
            return self.trainer_for(compute).compile(row, batch_size)
        except jax.errors.JaxRuntimeError as error:
            if memory.is_exhaustion(error):
                return None
            raise

    def _compile_to_fit(self, phase: Phase, row: Batch, kernel: Kernel) -> Attempt:
        candidates = self._candidates(phase, kernel)
        compute = self._first_to_fit(phase, candidates, 1.0)
        while True:
            compiled = self.compile(compute, row, phase.batch_size)
            # A TPU's compiler gives up without a figure. Half as much again is a guess that keeps the retries few.
            needed = memory.bytes_needed(compiled) if compiled else 1.5 * self.capacity
            candidates = candidates[candidates.index(compute) + 1 :]
            if needed <= _USABLE_SHARE * self.capacity or not candidates:
                return Attempt(compute, compiled)
            compute = self._first_to_fit(phase, candidates, needed / self._estimated_bytes(phase, compute))
            log.info(f"That leaves no room in a device's {self.capacity / GIB:,.1f} GiB. Trying it with {compute}.")

    def _candidates(self, phase: Phase, kernel: Kernel) -> list[Compute]:
        """From the fastest to the smallest. What the config sets is the same in all."""
        model, rows = self._config.model, phase.batch_size // sharding.row_shards(self._mesh)
        splits = sharding.divisors(rows)
        most = max(rows * phase.seq_len // _SMALLEST_MICRO_BATCH[self._platform], 1)
        cheap = [count for count in splits if count <= most]
        ways: list[tuple[Remat, int]] = [("off", count) for count in cheap]
        ways.append(("attention", cheap[-1]))
        ways.extend(("full", count) for count in splits if count >= cheap[-1])
        candidates = []
        for remat, count in ways:
            remat = model.remat or remat
            # Unrolled layers are faster, but only a loop makes a CPU free what remat recomputes. A TPU keeps the
            # loop too: that is the form in which the step has met its compiler.
            scan = (remat != "off" or self._platform == "tpu") if model.scan is None else model.scan
            candidates.append(Compute(kernel, scan, remat, self._config.train.micro_batches or count))
        return list(dict.fromkeys(candidates))

    def _first_to_fit(self, phase: Phase, candidates: list[Compute], correction: float) -> Compute:
        room = _USABLE_SHARE * self.capacity / correction
        return next((own for own in candidates if self._estimated_bytes(phase, own) <= room), candidates[-1])

    def _estimated_bytes(self, phase: Phase, compute: Compute) -> float:
        model, mesh, weights = (
            self._model(compute),
            self._mesh,
            sizes.matrix_weights(self._config.model, self._vocab_size),
        )
        # The weights and two moments, split over all devices; and the copy that the layers read, with its gradient.
        state = weights * (12 / mesh.size + 6 / (mesh.shape["fsdp"] * mesh.shape["tensor"]))
        tokens = phase.batch_size * phase.seq_len / (sharding.row_shards(mesh) * compute.micro_batches)
        logits = 0 if self._config.finetune.task else self._config.pretrain.mask_rate * self._vocab_size
        return state + tokens * (
            sizes.activation_bytes_per_token(model, phase.seq_len) / mesh.shape["tensor"] + 8 * logits
        )

    def _model(self, compute: Compute) -> ModelConfig:
        return dataclasses.replace(
            self._config.model,
            precision=self.precision,
            attention=compute.attention,
            scan=compute.scan,
            remat=compute.remat,
        )

    def _task(self, compute: Compute) -> Task:
        return self._make_task(self._model(compute))
