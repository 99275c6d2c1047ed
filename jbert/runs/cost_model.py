"""A model of how long a step that was compiled for GPUs takes. Only `plan --benchmark` ties it to a clock.

The kernels run one after another, each for the longer of its memory traffic and its arithmetic. Collectives run beside
them, one at a time, and cost only what the kernels then have to wait. docs/scale.md lists what this leaves out.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax.sharding import Mesh

from jbert.config import Architecture
from jbert.distributed.hardware import GPUS_PER_NODE, Gpu, chip_of
from jbert.runs.hlo import COLLECTIVES, ArrayType, Instruction, Module
from jbert.training.stages import Stage

PRODUCTS, ATTENTION, LAYERS = "matrix products", "attention", "norms, residuals and activations"
REST, WAITING = "optimizer, embeddings and loss", "waiting for other chips"

# The shares of the makers' figures that good kernels reach. Attention's is without dropout.
_MEMORY_SHARE, _LINK_SHARE, _PRODUCT_SHARE, _ATTENTION_SHARE = 0.8, 0.8, 0.69, 0.25
_LAUNCH_SECONDS, _COLLECTIVE_SECONDS = 2e-6, 10e-6
_NETWORK_BYTES_PER_SECOND = 50e9  # for each GPU of a node: one 400 Gb/s port
# For each score in jbert's attention kernels, without dropout and with it, as counted in an H100's machine code.
_FORWARD_INSTRUCTIONS, _BACKWARD_INSTRUCTIONS = (12.8, 17.7), (23.5, 33.4)
_TILE = 64

_KERNELS = ("fusion", "custom-call", "copy", "sort", "dot", "transpose")
_FUSED_ATTENTION = re.compile(r"jbert_attention_\w+|__cudnn\$fmha\w+")
_NOT_KERNELS = ("AllocateBuffer", "NopCustomCall")


def step_seconds(hlo: str, mesh: Mesh, model: Architecture, stage: Stage) -> dict[str, float] | None:
    """Return one step's time, by what it is spent on. None unless the mesh is of GPUs that jbert knows."""
    chip = chip_of(mesh.devices.flat[0].device_kind)
    if not chip or not chip.gpu:
        return None
    module = Module(hlo)
    spent = _CostModel(chip.gpu, chip.teraflops, mesh.shape, model, stage.seq_len).computation(module, module.entry)
    return {part: spent[part] for part in (PRODUCTS, ATTENTION, LAYERS, REST, WAITING)}


class _CostModel(NamedTuple):
    gpu: Gpu
    teraflops: float  # the peak in bfloat16
    mesh: Mapping[str, int]
    model: Architecture
    seq_len: int

    def computation(self, module: Module, name: str) -> dict[str, float]:
        spent: dict[str, float] = defaultdict(float)
        ends: dict[str, float] = {}  # of the collectives, on the clock that `spent` adds up to
        for instruction in module.instructions(name).values():
            now, kind = sum(spent.values()), instruction.opcode.removesuffix("-start").removesuffix("-done")
            if instruction.opcode in ("while", "call"):
                turns = module.turns(instruction.attributes)
                for part, seconds in self.computation(module, instruction.callee).items():
                    spent[part] += turns * seconds
            elif instruction.opcode == "conditional":  # such as a Reformer's kinds of layer, taken as equally common
                for branch in instruction.branches:
                    for part, seconds in self.computation(module, branch).items():
                        spent[part] += seconds / len(instruction.branches)
            elif kind in COLLECTIVES and instruction.opcode.endswith("-done"):
                spent[WAITING] += max(ends[instruction.operands[0].name] - now, 0)
            elif kind in COLLECTIVES:
                ends[instruction.name] = max([now, *ends.values()]) + self._collective(kind, instruction)
                if instruction.opcode == kind or '"is_sync":true' in instruction.attributes:
                    spent[WAITING] += ends[instruction.name] - now
            elif instruction.opcode in _KERNELS and not any(word in instruction.attributes for word in _NOT_KERNELS):
                part, arithmetic = self._arithmetic(module, instruction)
                traffic = _bytes_moved(module, instruction) / (_MEMORY_SHARE * self.gpu.gigabytes_per_second * 1e9)
                spent[part] += max(arithmetic, traffic) + _LAUNCH_SECONDS
        return spent

    def _arithmetic(self, module: Module, kernel: Instruction) -> tuple[str, float]:
        """Return the part of the step that the kernel counts towards, and how long its products take."""
        if kernel.opcode == "custom-call" and (fused := _FUSED_ATTENTION.search(kernel.attributes)):
            return ATTENTION, self._attention(fused[0], kernel.operands[0].arrays[0])
        seconds = sum(self._product(product) for product in _products(module, kernel))
        arrays = [array for instruction in (kernel, *kernel.operands) for array in instruction.arrays]
        if any(len(array.shape) > 2 and array.shape[-2:] == (self.seq_len,) * 2 for array in arrays):
            return ATTENTION, seconds
        if seconds:
            return PRODUCTS, seconds
        return LAYERS if "/layers/" in kernel.attributes else REST, 0

    def _attention(self, name: str, first_operand: ArrayType) -> float:
        """Return a fused kernel's time. It is bound by its instructions for each score, and it takes whole tiles."""
        is_backward, is_ours = "backward" in name.lower(), name.startswith("jbert")
        queries = math.prod(first_operand.shape) // (3 if is_ours else 1)  # ours reads them joined with keys and values
        spans = [
            _TILE * (1 + 2 * math.ceil(window / 2 / _TILE)) if window else math.inf
            for window in self.model.layer_windows
        ]
        keys = sum(min(span, self.seq_len) for span in spans) / self.model.layers
        rate = _ATTENTION_SHARE * self._peak(False)
        if self.model.attention_dropout:
            without, with_dropout = _BACKWARD_INSTRUCTIONS if is_backward else _FORWARD_INSTRUCTIONS
            rate *= without / with_dropout
        return 2 * (5 if is_backward else 2) * queries * keys / min(rate, self._peak(first_operand.dtype == "f32"))

    def _product(self, product: Instruction) -> float:
        left = product.operands[0].arrays[0]
        summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', product.attributes)
        depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", summed[1] if summed else ""))
        peak = self._peak("highest" in product.attributes.lower())
        if left.dtype == "f32":
            peak = min(peak, self._peak(False) / 2)  # TensorFloat-32
        return 2 * math.prod(product.arrays[0].shape) * depth / (_PRODUCT_SHARE * peak)

    def _peak(self, in_full_float32: bool) -> float:
        gpu = self.gpu
        return 2 * gpu.cores * gpu.lanes * gpu.gigahertz * 1e9 if in_full_float32 else self.teraflops * 1e12

    def _collective(self, kind: str, instruction: Instruction) -> float:
        """Return a collective's time as a ring. Only the data axis crosses between nodes."""
        chips = math.prod(self.mesh.values())
        members, nodes = instruction.group_size or chips, math.ceil(chips / GPUS_PER_NODE)
        speed = self.gpu.link_gigabytes_per_second * 1e9
        if nodes > 1 and (members == self.mesh["data"] or members > GPUS_PER_NODE):
            speed = min(speed, _NETWORK_BYTES_PER_SECOND * max(members / nodes, 1))
        input_bytes = sum(operand.bytes for operand in instruction.operands)
        share = (members - 1) / members
        sent = input_bytes * {"all-gather": members - 1, "all-reduce": 2 * share, "collective-permute": 1}.get(
            kind, share
        )
        return _COLLECTIVE_SECONDS + sent / (_LINK_SHARE * speed)


def _products(module: Module, kernel: Instruction) -> Iterator[Instruction]:
    if kernel.opcode == "dot" or (kernel.opcode == "custom-call" and "__cublas" in kernel.attributes):
        yield kernel
    elif kernel.opcode == "fusion":
        for inner in module.instructions(kernel.callee).values():
            yield from _products(module, inner)


def _bytes_moved(module: Module, kernel: Instruction) -> int:
    if kernel.opcode != "fusion":
        # A library call's last result is its scratch space.
        written = sum(array.bytes for array in kernel.arrays if array.dtype != "s8")
        return written + sum({operand.name: operand.bytes for operand in kernel.operands}.values())
    inner, moved = module.instructions(kernel.callee).values(), kernel.bytes

    def bytes_read(array: Instruction) -> int:
        """A fusion that only slices an array, or updates or scatters into it in place, does not read all of it."""
        total = 0
        for user in (line for line in inner if any(operand is array for operand in line.operands)):
            if user.opcode == "bitcast":
                total += bytes_read(user)
            elif user.opcode in ("slice", "dynamic-slice", "gather"):
                total += user.bytes
            elif user.opcode == "scatter" and user.operands[0] is array:
                total += user.operands[-1].bytes
            elif user.opcode != "dynamic-update-slice" or user.operands[0] is not array:
                total += array.bytes
        return min(total, array.bytes)

    for instruction in inner:
        if instruction.opcode == "parameter":
            moved += bytes_read(instruction)
        elif instruction.opcode == "dynamic-update-slice":
            moved -= instruction.bytes - instruction.operands[1].bytes
        elif instruction.opcode == "scatter":
            moved -= instruction.bytes - instruction.operands[-1].bytes
    return moved
