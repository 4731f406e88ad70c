"""Mesa's real drivers for NVIDIA, AMD, Adreno and Apple, on shims. Nothing executes."""

import itertools
import json
import re
import subprocess

import pytest

from tests.support import cases, needs
from tools import drivers
from tools.gpu_code import machine_code

needs.module("onnx")

from tools.bench.networks import NETWORKS  # noqa: E402

QUICK = {
    ("ampere", "denoiser", "f16"),
    ("navi31", "upscaler", "f16"),
    ("adreno740", "denoiser", "f32"),
    ("m1", "upscaler", "f32"),
}


def python_on(chip, *words, validate=False):
    needs.require(drivers.GPU_DRIVERS.is_dir(), "the folder of Mesa's GPU drivers")
    command, environment = drivers.CHIPS[chip].python(validate)
    return subprocess.run(
        [*command, *words], env=environment, cwd=drivers.ROOT, capture_output=True, text=True
    )


def check(chip, request):
    done = python_on(chip, "-m", "tests.support.on_chip", request, validate=True)
    assert done.returncode == 0, done.stderr[-2000:]
    output = drivers.FALSE_ALARM.sub("", done.stdout + done.stderr)
    assert not re.findall(r".*(?:VUID-|SYNC-HAZARD).*\n.*", output)
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["target"] == drivers.CHIPS[chip].target and found["kernels"]
    assert all(count > 0 and 0 < share <= 1 for count, share, _ in found["kernels"].values())
    assert {name: it[2] for name, it in found["kernels"].items() if it[2] != 0} == {}


def quick_if(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "chip", [quick_if(it in drivers.ONE_PER_DRIVER, it) for it in drivers.CHIPS]
)
def test_the_cases_load_and_submit_without_spills(chip):
    check(chip, "cases")


@pytest.mark.parametrize(
    ("chip", "network", "precision"),
    [
        quick_if(it in QUICK, *it)
        for it in itertools.product(drivers.ONE_PER_DRIVER, NETWORKS, ("f32", "f16"))
    ],
)
def test_a_network_loads_and_submits_without_spills(chip, network, precision):
    check(chip, f"{network}:{precision}")


BAD_PROGRAMS = """
from dataclasses import replace
from iree_spv import open_device
from iree_spv.compiler import compile_graph
from iree_spv.runtime import Executable
from iree_spv.runtime.statistics import compile_shader
from iree_spv.schedule.model import Schedule, axis
from tests.support import kernels
from tests.support.handmade import chain, chain_case
device = open_device()
sides = axis("oh", register=6), axis("ow", register=6), axis("oc", invocation=32, register=8)
options = kernels.options_for(Schedule(sides))
(huge,) = compile_graph(kernels.layer((6, 6), 8, 256, 1, 0), device.target, options).dispatches
assert compile_shader(device, huge).spills > 0
unordered = tuple(replace(step, barrier=False) for step in chain().dispatches)
try:
    Executable(device, replace(chain(), dispatches=unordered)).run(chain_case()[0])
finally:
    print("spills are seen")
"""


@pytest.mark.parametrize("chip", [quick_if(it == "navi31", it) for it in drivers.ONE_PER_DRIVER])
def test_spills_and_missing_barriers_would_be_seen(chip):
    done = python_on(chip, "-c", BAD_PROGRAMS, validate=True)
    assert "spills are seen" in done.stdout and "SYNC-HAZARD" in done.stdout, done.stderr


def test_the_report_has_the_drivers_figures():
    source = cases.DIRECTORY / "conv_batch2_four_output_channels.mlir"
    done = python_on("navi31", "-m", "iree_spv.cli.compile", str(source), "--report")
    header, row = (re.split(" {2,}", line) for line in done.stdout.splitlines()[:2])
    cells = dict(zip(header, row, strict=True))
    assert int(cells["registers"]) > 0 and cells["spills"] == "0" and "%" in cells["occupancy"]


@pytest.mark.parametrize("chip", ["ampere", "navi31", "adreno740"])
def test_the_tool_counts_a_tight_loop_and_holds_it_to_bounds(chip):
    bounds = ["per_product>=1", "per_product<=2", "per_output>=1", "registers<=1"]
    done = python_on(chip, "-m", "tools.gpu_code", chip, "--layer=resnet_3x3_56", *bounds)
    assert done.returncode == 1 and done.stderr.endswith("not met: registers<=1\n"), done.stderr


def test_loops_dual_issue_and_repeats_are_read():
    listing = """
    BB0:
        s_mov_b32 s0, 0 ; be800080
    BB1:
        s_waitcnt vmcnt(0)
        v_dual_fmac_f32 v0, v1, v2 :: v_dual_fmac_f32 v3, v4, v5
        (sy)(rpt2) mad.f16 hr0.x, hr1.x, hr2.x, hr0.x
        nop
        s_cbranch_scc1 BB1
        s_endpgm
    """
    code = machine_code.parse({"Assembly": listing})
    products = machine_code.products(code.hot_loop)
    assert (len(code.whole), len(code.hot_loop), len(products)) == (8, 6, 5)
    assert sum(map(machine_code.is_half, products)) == 3
