"""Whole runs on tiny layers. The clock is made up, and a count of rounds ends each, not time."""

import itertools
import json
import math
import re
import subprocess
import sys
import threading
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import filelock
import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import ops
from iree_spv.choose.entries import read_file
from iree_spv.cli import tune as command
from iree_spv.tuning import bench, builder, search, session, tables, worker
from iree_spv.tuning.report import html_report
from tests.support import needs
from tests.support.programs import MATMULS, elementwise
from tools.bench.layers import Layer

CONVOLUTION = Layer("tiny", (4, 4), 2, 4, (3, 3), (1, 1))
WORKER = Path(__file__).parent.parent / "support" / "faulty_worker.py"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def set_plan(faults=(), ratio=0.5, scale=None, **in_program):
        path = tmp_path / "plan.json"
        fields = {"faults": faults, "ratio": ratio, "scale": scale or {}} | in_program
        path.write_text(json.dumps(fields))
        monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-P", str(WORKER), str(path)))

    monkeypatch.setattr(session, "CONFIRMING", math.inf)  # After each round with a new winner.
    monkeypatch.setattr(session, "ROUND", 2)
    return set_plan


@pytest.fixture
def output(tmp_path):
    return tmp_path / "configs.json"


@pytest.fixture
def tune(output, swiftshader):
    def run(source=MATMULS, until=lambda result: len(trials(result)) >= 4, **options):
        def interrupt(result):
            if until(result):
                raise KeyboardInterrupt

        options = {"device": swiftshader, "budget": 120} | options
        with pytest.raises(session.Interrupted) as caught:
            iree_spv.tune(source, output=output, progress=interrupt, **options)
        return caught.value.result

    return run


@pytest.fixture
def finish(output, swiftshader, monkeypatch):
    """A run whose search ends after some rounds, and which then concludes as usual."""

    def run(source=MATMULS, rounds=1, **options):
        left = iter(range(rounds, 0, -1))
        monkeypatch.setattr(session, "allocate", lambda *it: next(left, 0) and allocate(*it))
        return iree_spv.tune(source, output=output, **{"device": swiftshader} | options)

    allocate = session.allocate
    return run


def trials(result):
    return [trial for dispatch in result.dispatches for trial in dispatch.trials]


def test_a_winner_survives_ctrl_c_applies_and_is_not_tried_again(plan, tune, output, swiftshader):
    plan(ratio=0.5)
    result = tune()
    (dispatch,) = result.dispatches  # Four equal products are tuned once.
    assert (dispatch.launches_before, result.before, result.after) == (4, 0.004, 0.002)
    (entry,) = read_file(output).entries
    assert (entry.device, entry.milliseconds, entry.speedup) == (swiftshader.name, 0.5, 2)
    program = iree_spv.compile(MATMULS, device=swiftshader, configs=output)
    assert [d.config_source for d in program.dispatches] == ["configs"] * 4
    x, w = np.random.default_rng(0).integers(-3, 4, (2, 4, 4)).astype(np.float32)
    assert (program(x, w) == x @ w @ w @ w @ w).all()

    again = tune()
    assert again.dispatches[0].source == "configs"
    assert {t.schedule for t in trials(again)}.isdisjoint(t.schedule for t in trials(result))
    assert read_file(output).entries == (entry,)

    output.unlink()  # The journal then gives the best of the past another chance.
    earlier = {trial.schedule for trial in trials(result) + trials(again)}
    assert trials(tune(until=trials))[0].schedule in earlier


def test_a_range_is_tuned_at_its_typical_size(plan, tune, output, swiftshader):
    plan(ratio=0.5)
    source, shapes = elementwise("?x4"), [(iree_spv.Dim(1, 99, typical=12), 4)] * 2
    tune(source, shapes=shapes)
    program = iree_spv.compile(source, device=swiftshader, shapes=shapes, configs=output)
    assert [it.config_source for it in program.dispatches] == ["configs"]
    for rows in (1, 12, 99):
        x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
        assert (program(x, x) == 2 * x).all()


def test_faults_cost_one_candidate_each_and_are_never_installed(plan, tune, output, monkeypatch):
    plan(["crash", "wrong", "idle", "hang", "slow"], ratio=0.5)
    monkeypatch.setattr(search, "PATIENCE", 2.0)
    result = tune(until=lambda result: result.after < result.before, max_compile=20)
    verdicts = [trial.verdict for trial in trials(result)]
    faults = ["crashed", "hung", "slow to compile", "wrong", "wrong"]
    assert sorted(verdicts[:5]) == faults
    (entry,) = read_file(output).entries
    assert [t.schedule for t in trials(result) if t.verdict == "installed"] == [str(entry.schedule)]
    assert html_report(result).count('<text class="failed"') >= 5


def test_the_figure_reported_is_the_whole_programs_with_its_spread_and_cost(plan, finish, output):
    plan(ratio=0.5, in_match=0.8)
    result = finish()
    assert (result.before, result.after) == pytest.approx((0.004, 0.0032))
    assert result.spread == pytest.approx((1.25, 1.25)) and result.turns >= 5
    assert read_file(output).entries[0].speedup == 2
    whole, first, last = tables.conclusion(result)
    assert "4.00 -> 3.20 ms, 1.25x (1.25x to 1.25x over" in whole and "first result" in first
    assert last.endswith(f"1 entry is in {output}")


def test_a_slower_first_result_is_reported(plan, finish):
    plan(["slow", "slow"], ratio=0.5)
    before, after = finish().first_result
    assert after - before == pytest.approx(9, abs=2)


def test_a_kernel_that_is_faster_only_alone_is_not_installed(plan, finish, output):
    plan(ratio=0.5, in_match=1.0)
    result = finish()
    assert any(trial.verdict == "won" for trial in trials(result))
    assert read_file(output).entries == () and result.after == result.before
    assert "nothing was installed" in tables.conclusion(result)[-1]


def test_entries_that_fail_the_last_timing_are_taken_out_again(plan, finish, output, monkeypatch):
    def spoil(result):
        assert result.installed == len(read_file(output).entries) == 1
        monkeypatch.setattr(bench.Bench, "time", lambda *_: 1.0)

    plan(ratio=0.5)
    result = finish(progress=spoil)
    assert read_file(output).entries == () and (result.installed, result.turns) == (0, 0)
    assert "no clear gain" in result.notes[0]


def stack(*widths, padding=(1,)):
    x = ops.input((1, 8, 6, 6))
    pairs = zip((8, *widths), widths, itertools.cycle(padding), strict=False)
    for before, after, pad in pairs:
        x = ops.conv2d(x, np.ones((after, before, 3, 3), np.float32), padding=pad)
    return x


def test_the_program_that_is_timed_is_the_one_that_compile_makes(
    plan, finish, output, swiftshader, monkeypatch
):
    def describe(dispatches):
        return [(d.spirv, d.bindings, d.workgroup_count, d.barrier) for d in dispatches]

    builds, build = [], builder.Builder.build
    monkeypatch.setattr(
        builder.Builder, "build", lambda *it: builds.append(build(*it)) or builds[-1]
    )
    plan(ratio=0.5)
    source = stack(8, 8, 8, 12)
    assert finish(source, rounds=2).installed
    for made, configs in ((builds[0], None), (builds[-1], output)):
        program = iree_spv.compile(source, device=swiftshader, configs=configs)
        assert describe(made[0].bundle.dispatches) == describe(program.dispatches)


def test_a_layer_that_shares_its_kernel_is_raced_against_that_one_and_leaves_alone(
    plan, finish, output, swiftshader, monkeypatch
):
    def kernels(dispatches):
        return [it.spirv for it in dispatches if "_combine" not in it.name]

    linked, link = [], builder.Linker.link
    monkeypatch.setattr(builder.Linker, "link", lambda *it: linked.append(link(*it)) or linked[-1])
    plan(ratio=0.5)
    monkeypatch.setattr(session, "ROUND", 1)
    weights = np.ones((16, 8, 3, 3), np.float32)
    source = tuple(ops.conv2d(ops.input((1, 8, n, 6)), weights) for n in (6, 10, 14))
    assert finish(source).installed == 1
    untuned, tuned = (
        kernels(iree_spv.compile(source, device=swiftshader, configs=it).dispatches)
        for it in (None, output)
    )
    (changed,) = (old for old, new in zip(untuned, tuned, strict=True) if old != new)
    assert untuned.count(changed) > 1
    timed = [(it.bundle.function, kernels(it.bundle.dispatches)) for it in linked]
    assert timed[:2] == [("program", untuned), ("baseline", [changed])]
    assert timed[-1] == ("program", tuned)


def test_a_pytorch_module_is_tuned_for_its_patch(plan, finish, output, swiftshader):
    torch = needs.module("torch")
    plan(ratio=0.5)
    module = torch.nn.Conv2d(2, 4, 3, padding=1).eval()
    options = {"example_inputs": (torch.zeros(1, 2, 12, 12),), "patch": 8}
    assert finish(module, **options).installed
    program = iree_spv.compile(module, device=swiftshader, configs=output, **options)
    assert [dispatch.config_source for dispatch in program.dispatches] == ["configs"]


def test_every_dispatch_is_timed_and_none_is_called_kept_untried(plan, tune):
    plan(ratio=1)
    result = tune(stack(8, 12, 16, 20), until=trials)
    assert [d.before for d in result.dispatches] == pytest.approx([1e-3] * 4)
    outcomes = {(bool(d.trials), tables.outcome(d)) for d in result.dispatches}
    assert outcomes == {(True, "kept (rule)"), (False, "not tried")}


def test_a_stage_that_outlasts_the_budget_is_not_awaited(output, swiftshader, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(builder, "form_dispatches", lambda *_: may_end.wait(60))
    try:
        with pytest.warns(iree_spv.CompileWarning, match="nothing was tuned.* too short to"):
            result = iree_spv.tune(MATMULS, output=output, device=swiftshader, budget=0.5)
    finally:
        may_end.set()
    assert result.seconds < 30 and result.before == result.after == 0
    assert str(output) not in " ".join(tables.conclusion(result))


@pytest.mark.parametrize("kind", ["f16", "f16-fast", "int8"])
def test_no_right_candidate_is_called_wrong_in_lower_precision(plan, finish, lavapipe, kind):
    plan(ratio=1)
    needs.module("onnxruntime")
    from tools.bench import networks, quantized

    def layers(net):
        return net.conv(net.conv("image", 16, activation="silu"), 16, 1)

    model = networks.Network(layers, 8, (6, 6), (6, 6)).build()
    source = quantized.quantize(model, "qdq") if kind == "int8" else model
    precision = "f32" if kind == "int8" else kind
    result = finish(source, device=lavapipe, precision=precision, max_unrolled=64)
    assert trials(result) and not any(dispatch.note for dispatch in result.dispatches)
    assert {trial.verdict for trial in trials(result)} <= {"timed", "won", "installed"}


def test_the_search_from_the_default_installs_nothing_slower(plan, tune, output):
    plan(ratio=1.2)
    result = tune(from_default=True)
    assert read_file(output).entries == ()
    assert result.after == result.before


def test_no_candidate_unrolls_more_than_allowed(plan, tune):
    plan(ratio=1.2)
    tried = trials(tune(CONVOLUTION.mlir(), max_unrolled=6))
    sizes = [re.findall(r"(?:register|vector)=(\d+)", trial.schedule) for trial in tried]
    assert 1 < max(math.prod(map(int, factors)) for factors in sizes) <= 6


def test_the_budget_goes_to_the_dispatch_that_takes_the_time(plan, tune):
    plan(ratio=1, scale={"conv": 1000})
    image = iree_spv.ops.input((1, 2, 4, 4))
    convolved = iree_spv.ops.conv2d(image, np.ones((4, 2, 3, 3), np.float32))
    result = tune((convolved, iree_spv.ops.relu(iree_spv.ops.input((8,)))))
    assert {"conv" in d.op: bool(d.trials) for d in result.dispatches} == {True: True, False: False}


def test_winograd_is_raced_under_the_error_limit(plan, tune, output, swiftshader):
    plan(ratio=1, scale={"winograd": 0.1})
    source = CONVOLUTION.mlir()

    def has_changed(result):
        return result.convolutions[0].after != "direct"

    result = tune(source, has_changed, winograd="auto", max_error=1e-6)
    (convolution,) = result.convolutions
    assert convolution.errors["f6"] > 1e-6 and "f6" not in convolution.seconds
    assert result.after == pytest.approx(0.3 * result.before)
    (entry,) = read_file(output).entries
    assert f"f{entry.winograd}" == convolution.after and entry.error <= 1e-6
    program = iree_spv.compile(source, device=swiftshader, configs=output, winograd="auto")
    assert any("winograd" in dispatch.name for dispatch in program.dispatches)

    output.write_text(output.read_text().replace(f'"winograd": {entry.winograd}', '"winograd": 6'))
    assert "max_error" in tune(source, bool, winograd="auto", max_error=1e-6).notes[0]
    assert read_file(output).entries[0].winograd != 6


def test_real_timestamps_on_each_driver(tune, device):
    result = tune(device=device, until=trials)
    assert {trial.verdict for trial in trials(result)} <= {"timed", "won", "installed"}
    assert 0 < result.after <= result.before


def test_the_command_ends_with_its_budget_a_table_and_a_report(tmp_path, output):
    (tmp_path / "a.mlir").write_text(elementwise("8x8"))
    words = [tmp_path / "a.mlir", "-o", output, "--budget=4", "--report", tmp_path / "a.html"]
    words += ["--device", needs.driver("swiftshader")]
    done = CliRunner().invoke(command.main, list(map(str, words)))
    assert done.exit_code == 0, done.output
    assert "before ms" in done.stdout and "total" in done.stdout
    assert "Best time against tuning time" in (tmp_path / "a.html").read_text(encoding="utf-8")
    read_file(output)


@pytest.mark.parametrize("name", ["a.mlir", "c.json", "c.json.trials"])
def test_the_report_overwrites_none_of_the_tuners_files(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(command.main, ["a.mlir", "-o", "c.json", "--report", name])
    assert done.exit_code == 2 and "a file of its own" in done.stderr


def test_a_worker_that_cannot_start_is_an_error(monkeypatch, output, swiftshader):
    monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-c", "raise SystemExit('no luck')"))
    with pytest.raises(iree_spv.Error, match="no luck"):
        iree_spv.tune(MATMULS, output=output, device=swiftshader)


@pytest.mark.parametrize(
    "bad", [{"budget": 0}, {"budget": float("nan")}, {"max_error": -1}, {"max_compile": 0}]
)
def test_bad_numbers_are_refused(bad, output):
    with pytest.raises(iree_spv.Error, match=next(iter(bad))):
        iree_spv.tune(MATMULS, output=output, **bad)


@pytest.mark.parametrize("winograd", ["annotated", "f6"])
def test_an_error_limit_that_would_bind_nothing_is_refused(winograd, output):
    with pytest.raises(iree_spv.Error, match=r"max_error .*auto"):
        iree_spv.tune(MATMULS, output=output, winograd=winograd, max_error=1e-6)


def test_the_report_plots_every_candidate_and_keeps_names_as_text(plan, tune):
    plan()
    result, name = tune(), '<script src="x">&'
    dispatches = tuple(replace(d, name=name, op=name) for d in result.dispatches)
    page = html_report(replace(result, function=name, device=name, dispatches=dispatches))
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page)
    assert tags.count("circle") == len(trials(result)) and tags.count("svg") == 2
    assert {"script", "link", "img"}.isdisjoint(tags) and name in texts


def test_a_killed_tuner_leaves_its_winner_and_no_worker(plan, output, tmp_path):
    plan(ratio=0.5)
    script = f"""
import os, iree_spv
from iree_spv.tuning import session, worker
session.CONFIRMING = 1e9
worker.COMMAND = {worker.COMMAND!r}
device = {needs.driver("swiftshader")!r}
end = lambda result: result.after < result.before and os.kill(os.getpid(), 9)
iree_spv.tune({MATMULS!r}, output={str(output)!r}, device=device, progress=end)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert [entry.speedup for entry in read_file(output).entries] == [2]
    locks = list(tmp_path.glob("alive-*"))
    assert locks
    for path in locks:  # Each worker holds its own for as long as it lives.
        with filelock.FileLock(path, timeout=60):
            pass
