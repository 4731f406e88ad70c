"""Whole runs on tiny layers. The clock is made up, and a count of rounds ends each, not time."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import filelock
import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv.choose.entries import read_file
from iree_spv.cli import tune as command
from iree_spv.tuning import bench, search, session
from iree_spv.tuning.report import html_report
from tests.support import needs
from tests.support.programs import MATMULS, elementwise
from tools.bench.layers import Layer

CONVOLUTION = Layer("tiny", (4, 4), 2, 4, (3, 3), (1, 1))
WORKER = Path(__file__).parent.parent / "support" / "faulty_worker.py"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def set_plan(faults=(), ratio=0.5, scale=None):
        path = tmp_path / "plan.json"
        path.write_text(json.dumps({"faults": faults, "ratio": ratio, "scale": scale or {}}))
        monkeypatch.setattr(bench, "COMMAND", (sys.executable, "-P", str(WORKER), str(path)))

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

    plan(ratio=1)
    again = tune()
    assert again.dispatches[0].source == "configs"
    assert {t.schedule for t in trials(again)}.isdisjoint(t.schedule for t in trials(result))
    assert read_file(output).entries == (entry,)

    output.unlink()  # The journal then gives the best of the past another chance.
    earlier = {trial.schedule for trial in trials(result) + trials(again)}
    assert len([t for t in trials(tune(until=trials)) if t.schedule in earlier]) == 1


def test_faults_cost_one_candidate_each_and_are_never_installed(plan, tune, output, monkeypatch):
    plan(["crash", "wrong", "idle", "hang"], ratio=0.5)
    monkeypatch.setattr(search, "PATIENCE", 4.0)
    result = tune(until=lambda result: result.after < result.before)
    verdicts = [trial.verdict for trial in trials(result)]
    assert sorted(verdicts[:4]) == ["crashed", "hung", "wrong", "wrong"]
    (entry,) = read_file(output).entries
    assert [t.schedule for t in trials(result) if t.verdict == "installed"] == [str(entry.schedule)]
    assert html_report(result).count('<text class="failed"') >= 4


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
    tune(source, lambda result: True, winograd="auto", max_error=1e-6)
    assert read_file(output).entries[0].winograd != 6


def test_real_timestamps_on_each_driver(tune, device):
    result = tune(device=device, until=trials)
    assert {trial.verdict for trial in trials(result)} <= {"timed", "installed"}
    assert 0 < result.after <= result.before


def test_the_command_ends_with_its_budget_a_table_and_a_report(tmp_path, output):
    (tmp_path / "a.mlir").write_text(elementwise("8x8"))
    words = [tmp_path / "a.mlir", "-o", output, "--budget=2", "--report", tmp_path / "a.html"]
    words += ["--device", needs.driver("swiftshader")]
    done = CliRunner().invoke(command.main, list(map(str, words)))
    assert done.exit_code == 0, done.output
    assert "before ms" in done.stdout and "total" in done.stdout
    assert "Best time against tuning time" in (tmp_path / "a.html").read_text(encoding="utf-8")
    read_file(output)


def test_a_worker_that_cannot_start_is_an_error(monkeypatch, output, swiftshader):
    monkeypatch.setattr(bench, "COMMAND", (sys.executable, "-c", "raise SystemExit('no luck')"))
    with pytest.raises(iree_spv.Error, match="no luck"):
        iree_spv.tune(MATMULS, output=output, device=swiftshader)


@pytest.mark.parametrize("bad", [{"budget": 0}, {"budget": float("nan")}, {"max_error": -1}])
def test_bad_numbers_are_refused(bad, output):
    with pytest.raises(iree_spv.Error, match=next(iter(bad))):
        iree_spv.tune(MATMULS, output=output, **bad)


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
from iree_spv.tuning import bench
bench.COMMAND = {bench.COMMAND!r}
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
