"""The cost model on programs that are small enough to cost by hand."""

import dataclasses

import numpy as np
import pytest

from jbert.config import ModelConfig
from jbert.runs import cost_model
from jbert.runs.hlo import Module
from jbert.training.stages import Stage

MEMORY, PRODUCTS, LINK, LAUNCH = 0.8 * 3352e9, 0.69 * 989e12, 0.8 * 450e9, 2e-6
PRODUCT = """\
  %left = bf16[4096,1024]{1,0} parameter(0)
  %right = bf16[1024,4096]{1,0} parameter(1)
  %product = (bf16[4096,4096]{1,0}, s8[4194304]{0}) custom-call(%left, %right), \
custom_call_target="__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"]}
"""
PRODUCT_SECONDS = 2 * 4096 * 1024 * 4096 / PRODUCTS + LAUNCH


def seconds(entry, others="", kind="NVIDIA H100 80GB HBM3", data=8, **model):
    device = dataclasses.make_dataclass("Device", ["device_kind"])(kind)
    mesh = dataclasses.make_dataclass("Mesh", ["devices", "shape"])(np.array([device]), {"data": data})
    hlo = f"{others}ENTRY %main () -> f32[] {{\n{entry}}}\n"
    found = cost_model.step_seconds(hlo, mesh, ModelConfig(**model), Stage(0, 1, 512, 256))
    return found and {part: value for part, value in found.items() if value}


def test_a_product_is_bound_by_arithmetic_and_only_gpus_have_a_model():
    assert seconds(PRODUCT) == pytest.approx({cost_model.PRODUCTS: PRODUCT_SECONDS})
    assert seconds(PRODUCT, kind="TPU v5 lite") is None


def test_a_loop_counts_each_turn_and_a_slice_only_what_it_moves():
    others = """\
%move (all: f32[24,1000000], at: s32[]) -> f32[24,1000000] {
  %all = f32[24,1000000] parameter(0)
  %at = s32[] parameter(1)
  %one = f32[1,1000000] dynamic-slice(%all, %at, %at)
  ROOT %updated = f32[24,1000000] dynamic-update-slice(%all, %one, %at, %at)
}
%body (stack: f32[24,1000000]) -> f32[24,1000000] {
  %stack = f32[24,1000000] parameter(0)
  %zero = s32[] constant(0)
  ROOT %moved = f32[24,1000000] fusion(%stack, %zero), calls=%move, metadata={op_name="encoder/layers/add"}
}
"""
    loop = '  %loop = f32[24,1000000] while(), body=%body, backend_config={"known_trip_count":{"n":"24"}}\n'
    assert seconds(loop, others) == pytest.approx({cost_model.LAYERS: 24 * ((8e6 + 4) / MEMORY + LAUNCH)})


@pytest.mark.parametrize("branches", ["branch_computations={%a.1, %b}", "true_computation=%a.1, false_computation=%b"])
def test_a_conditional_costs_the_mean_of_its_branches(branches):
    others = "".join(
        f"%{name} (x: f32[{size}]) -> f32[{size}] {{\n  %x = f32[{size}] parameter(0)\n"
        f"  ROOT %y = f32[{size}] copy(%x)\n}}\n"
        for name, size in {"a.1": 10**6, "b": 3 * 10**6}.items()
    )
    entry = f"  %either = f32[1] conditional(), {branches}\n"
    assert seconds(entry, others) == pytest.approx({cost_model.REST: 16e6 / MEMORY + LAUNCH})


@pytest.mark.parametrize(("windows", "keys"), [((), 512), ((0, 128), 352), ((16,), 192)])
@pytest.mark.parametrize(("dropout", "forward", "backward"), [(0, 1, 1), (0.1, 17.7 / 12.8, 33.4 / 23.5)])
def test_fused_attention_counts_the_tiles_in_sight_and_the_cost_of_dropout(windows, keys, dropout, forward, backward):
    entry = "  %joined = bf16[32,512,16,192] parameter(0)\n" + "".join(
        f'  %{name} = bf16[32,512,16,64] custom-call(%joined), metadata={{op_name="jbert_attention_{name}/call"}}\n'
        for name in ("forward", "backward")
    )
    flops = (2 * forward + 5 * backward) * 2 * 32 * 512 * 1024 * keys
    expected = {cost_model.ATTENTION: flops / (989e12 / 4) + 2 * LAUNCH}
    assert seconds(entry, windows=windows, attention_dropout=dropout) == pytest.approx(expected)


def test_a_scatter_costs_its_updates_and_not_the_whole_table():
    others = """\
%add (table: f32[30000,1000], ids: s32[100,1], rows: f32[100,1000]) -> f32[30000,1000] {
  %table = f32[30000,1000] parameter(0)
  %ids = s32[100,1] parameter(1)
  %rows = f32[100,1000] parameter(2)
  ROOT %added = f32[30000,1000] scatter(%table, %ids, %rows), to_apply=%sum
}
"""
    entry = "  %gradient = f32[30000,1000] fusion(), calls=%add\n"
    assert seconds(entry, others) == pytest.approx({cost_model.REST: (3 * 4e5 + 400) / MEMORY + LAUNCH})


@pytest.mark.parametrize(("chips", "speed"), [(8, LINK), (16, 0.8 * 8 * 50e9)])
def test_a_collective_costs_what_the_kernels_beside_it_do_not_hide(chips, speed):
    start = "  %sums = f32[10000000] parameter(2)\n"
    start += f"  %start = f32[10000000] all-reduce-start(%sums), replica_groups=[1,{chips}]<=[{chips}]\n"
    done, ring = "  %done = f32[10000000] all-reduce-done(%start)\n", 2 * 4e7 * (chips - 1) / chips / speed + 10e-6
    assert seconds(start + done + PRODUCT, data=chips)[cost_model.WAITING] == pytest.approx(ring)
    assert seconds(start + PRODUCT + done, data=chips)[cost_model.WAITING] == pytest.approx(ring - PRODUCT_SECONDS)


@pytest.mark.parametrize("groups", ["{{0,1,2,3},{4,5,6,7}}", "[2,4]<=[8]", "mesh['axis_0'=2,'axis_1'=4] {'axis_1'}"])
def test_every_way_to_write_replica_groups_is_read(groups):
    module = Module(f"ENTRY %main () -> f32[] {{\n  %sum = f32[] all-reduce(), replica_groups={groups}, a=b\n}}\n")
    assert module.instructions("main")["sum"].group_size == 4
