"""The programs that `benchmarks.speed` times. Each lives in a process of its own, so that its memory is its own."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import Config
from jbert.distributed import memory
from jbert.distributed.mesh import place
from jbert.runs.compiler import StepCompiler
from jbert.runs.devices import devices_at_hand
from jbert.runs.run import choose_kernels
from jbert.tasks.base.task import Setup
from jbert.tasks.mlm import Mlm
from jbert.tokenizer import load_tokenizer
from jbert.training.stages import plan_stages
from jbert.types import Batch

AS_IT_COMES, AT_MASKS, COMPILED = "Transformers as it comes", "  at masked positions only", "  and under torch.compile"

_SQUARE = {False: 2048, True: 8192}  # the side of the matrices whose product sets the ceiling, without and with a GPU


class Program(NamedTuple):
    """Its functions return when the device is done."""

    step: Callable[[Batch], object]
    multiply: Callable[[], object]
    peak_bytes: Callable[[], int]


def _jbert(config: Config, on_gpu: bool) -> Program:
    memory.reuse_freed_memory()  # as the commands do
    devices = devices_at_hand(config)
    mesh = devices.mesh(config)
    setup = Setup(config.model.architecture, load_tokenizer(config.data.tokenizer), config.train.seq_len)
    task = Mlm(config.pretrain, setup)
    kernels = choose_kernels(config, task, plan_stages(config), mesh, devices, {})
    compiler = StepCompiler(config, task, mesh, devices.capacity, kernels)
    trainer, (stage,), compiled = compiler.trainer, plan_stages(config), None
    state, square = (
        trainer.vectors.join(trainer.init()),
        jnp.ones((_SQUARE[on_gpu],) * 2, trainer.task.network.compute.precision),
    )

    def step(batch: Batch) -> None:
        nonlocal state, compiled
        compiled = compiled or compiler.compile_stage(stage, batch.take(slice(1))).compiled
        inputs = place(mesh, batch.take, np.arange(batch.size)), trainer.stop_votes(False), trainer.frozen
        state, _ = jax.block_until_ready(compiled(state, *inputs))

    return Program(step, lambda: (square @ square).block_until_ready(), memory.peak_bytes)


def _peer(name: str, config: Config, vocab_size: int, on_gpu: bool) -> Program:
    jax.config.update("jax_platforms", "cpu")
    import torch

    from benchmarks.peer import Peer

    device, precision = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    peer, backend = Peer(config, vocab_size, device), getattr(torch, device)
    square = torch.ones((_SQUARE[on_gpu],) * 2, dtype=precision, device=device)

    def step(batch: Batch) -> None:
        if name == AS_IT_COMES:
            peer.step_as_it_comes(batch)
        else:
            peer.leanest_step(batch, compiled=name == COMPILED)()
        backend.synchronize()

    def multiply() -> None:
        torch.matmul(square, square)
        backend.synchronize()

    return Program(step, multiply, torch.cuda.max_memory_allocated if on_gpu else memory.peak_bytes)


_program: Program  # of this process


def _start(name: str, config: Config, vocab_size: int, on_gpu: bool) -> None:
    global _program
    os.environ.update(CUDA_VISIBLE_DEVICES="0", XLA_PYTHON_CLIENT_PREALLOCATE="false")  # all share one GPU
    _program = _jbert(config, on_gpu) if name == "jbert" else _peer(name, config, vocab_size, on_gpu)


def _call(function: str, *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = getattr(_program, function)(*arguments)
    return time.perf_counter() - started, result if function == "peak_bytes" else None


class Contestant(ProcessPoolExecutor):
    def __init__(self, name: str, config: Config, vocab_size: int, on_gpu: bool) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (name, config, vocab_size, on_gpu))
        self._product_flops = 2 * _SQUARE[on_gpu] ** 3

    def seconds_for(self, batch: Batch) -> float:
        return self.submit(_call, "step", batch).result()[0]

    def peak_bytes(self) -> int:
        return self.submit(_call, "peak_bytes").result()[1]

    def ceiling(self) -> float:
        """Operations a second in the fastest of some large matrix products."""
        return self._product_flops / min(self.submit(_call, "multiply").result()[0] for _ in range(8))
