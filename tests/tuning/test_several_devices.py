"""Tuning through agents and on a Ray cluster. Kernels really run, but the clock is made up."""

import itertools
import math
import os
import random
import signal

import numpy as np
import pytest

import iree_spv
from iree_spv.choose.entries import read_file
from iree_spv.runtime import vk
from iree_spv.tuning import search, session
from iree_spv.tuning.bench import Bench
from tests.support import agents, needs
from tests.support.programs import MATMULS


@pytest.fixture
def asked(monkeypatch):
    """Each candidate and each entry is twice as fast as the rule. Gives the requests as they come,
    each with its bench; and calls the functions in `hooks` before each."""
    real, log, hooks = Bench.ask, [], []

    def ask(bench, subject, method, *rest):
        for hook in hooks:
            hook(bench)
        found, launches = real(bench, subject, method, *rest), subject.bundle.dispatches
        log.append((bench, subject, method))
        times = [0.01 / (1 + (it.config_source == "configs")) for it in launches]
        if subject.bundle.function != "program":
            times[1:] = [0] * len(times[1:])
        return {"time": sum(times), "profile": times}.get(method, found)

    monkeypatch.setattr(Bench, "ask", ask)
    monkeypatch.setattr(session, "CONFIRMING", math.inf)
    monkeypatch.setattr(session, "ROUND", 2)
    return log, hooks


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def run(rounds, **options):
        left, allocate = iter(range(rounds, 0, -1)), session.allocate
        monkeypatch.setattr(session, "allocate", lambda *it: next(left, 0) and allocate(*it))
        return iree_spv.tune(MATMULS, output=tmp_path / "a.json", budget=300, **options)

    return run


def kill(bench):
    if not (channel := bench._worker.channel).is_stopped:
        os.kill(channel.process.pid, signal.SIGKILL)


def is_applied(path, **place):
    program = iree_spv.compile(MATMULS, configs=path, **place)
    x, w = np.random.default_rng(0).integers(-3, 4, (2, 4, 4)).astype(np.float32)
    is_right = (program(x, w) == x @ w @ w @ w @ w).all()
    return is_right and program.dispatches[0].config_source == "configs"


def test_entries_carry_the_agents_target_and_the_host_needs_no_vulkan(
    asked, tune, agent, monkeypatch
):
    monkeypatch.setattr(vk, "_loader", None)
    remote = agents.command(agent, "lavapipe")
    result = tune(1, remote=remote)
    (entry,) = read_file(result.output).entries
    assert (entry.target, entry.device) == ("lavapipe-26", result.device)
    assert result.before == 2 * result.after and is_applied(result.output, remote=remote)


def test_ten_kills_lose_no_confirmed_entry(asked, tune, agent):
    rng, kills, confirmed = random.Random(0), [], []
    moments = set(itertools.accumulate(rng.randrange(4, 16) for _ in range(10)))

    def at_moments(bench, count=itertools.count()):  # noqa: B008
        if confirmed and next(count) in moments:
            kills.append(kill(bench))
            assert read_file(output[0]).entries == confirmed[0]

    def note(result):
        output[:] = [result.output]
        confirmed.extend([read_file(result.output).entries] * result.installed)

    output = []
    asked[1].append(at_moments)
    result = tune(8, remote=agents.command(agent), progress=note)
    assert len(kills) == 10 and read_file(result.output).entries == confirmed[0] != ()
    assert {trial.verdict for trial in result.dispatches[0].trials} == {"timed", "installed"}


def test_a_stalled_link_costs_one_candidate(asked, tune, agent, monkeypatch):
    def stall(self, bench, candidate, race=search.Search.race, calls=itertools.count()):  # noqa: B008
        if next(calls) == 0:
            candidate.subjects[0].patience = 0
            os.kill(bench._worker.channel.process.pid, signal.SIGSTOP)
        race(self, bench, candidate)

    monkeypatch.setattr(search.Search, "race", stall)
    result = tune(2, remote=agents.command(agent))
    verdicts = [trial.verdict for trial in result.dispatches[0].trials]
    assert verdicts.count("hung") == 1 and "installed" in verdicts


def unpluggable(agent, path):
    """A command that works until the file that is given with it is deleted."""
    text = f"[ -e {path}.cable ] && exec {agents.command(agent)}; echo 'no device' >&2; exit 1"
    path.with_suffix(".cable").touch()
    return agents.script(path, text), path.with_suffix(".cable")


def test_devices_share_a_search_and_outlast_the_first(asked, tune, agent, tmp_path, monkeypatch):
    (first, cable), (second, _) = (unpluggable(agent, tmp_path / name) for name in "ab")
    log, _ = asked

    def unplug(result):
        if cable.exists():
            cable.unlink()
            kill(log[0][0])

    monkeypatch.setattr("iree_spv.tuning.bench._PAUSES", (0,))
    result = tune(2, remote=[first, second], progress=unplug)
    assert result.installed == 1 and result.notes[0].count("no device") == 1
    homes = {}
    for bench, subject, method in log:
        if subject.bundle.function == "candidate" and method == "time":
            assert homes.setdefault(subject, bench) is bench
    assert len(set(homes.values())) == 2
    for bench in set(homes.values()):  # Each has timed the baseline for itself.
        assert "baseline" in {
            it.bundle.function for own, it, m in log if (own, m) == (bench, "time")
        }


def test_losing_the_last_device_is_an_error_that_keeps_the_entries(
    asked, tune, agent, tmp_path, monkeypatch
):
    remote, cable = unpluggable(agent, tmp_path / "a")
    monkeypatch.setattr("iree_spv.tuning.bench._PAUSES", (0,))
    with pytest.raises(iree_spv.Error, match=r"SwiftShader.* is lost.*no device"):
        tune(3, remote=remote, progress=lambda _: (cable.unlink(), kill(asked[0][0][0])))
    assert len(read_file(tmp_path / "a.json").entries) == 1


def test_devices_of_different_kinds_are_not_mixed(tune, agent):
    same, other = agents.command(agent), agents.command(agent, "lavapipe")
    with pytest.raises(iree_spv.Error, match=r"devices differ: SwiftShader.*; llvmpipe"):
        tune(1, remote=[same, other])
    with pytest.raises(iree_spv.Error, match="given twice"):
        tune(1, remote=[same, same])
    with pytest.raises(iree_spv.Error, match="only one of"):
        tune(1, remote=same, cluster="127.0.0.1:1")


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """A head with no device and no processor, and two nodes with one of each; all on loopback."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings |= {"VK_DRIVER_FILES": needs.driver("swiftshader"), "HOME": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    # Even with the dashboard and the statistics off, that process asks clouds' metadata addresses.
    monkeypatch.setattr(
        needs.module("ray._private.node").Node, "start_api_server", lambda *_, **__: 0
    )
    options = {"node_ip_address": "127.0.0.1", "object_store_memory": 2**27}
    started = needs.module("ray.cluster_utils").Cluster()
    try:
        started.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, **options)
        nodes = [started.add_node(num_cpus=1, resources={"vulkan": 1}, **options) for _ in "ab"]
        yield started, nodes
    finally:
        started.shutdown()


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", [0, 1])
def test_a_search_on_a_cluster_outlasts_a_node(asked, tune, cluster, swiftshader, victim):
    (started, nodes), (log, hooks), rounds = cluster, asked, []

    def halfway(bench):
        if len(rounds) == 2 and log[-1][2] == "time" and len(nodes) == 2:
            started.remove_node(nodes.pop(victim), allow_graceful=False)

    hooks.append(halfway)
    result = tune(4, cluster=started.address, progress=rounds.append)
    assert len({bench for bench, *_ in log}) == 2 and "is lost" in result.notes[0]
    assert len(result.dispatches[0].trials) > len(rounds[1].dispatches[0].trials)
    assert {trial.verdict for trial in result.dispatches[0].trials} == {"timed", "installed"}
    assert is_applied(result.output, device=swiftshader)
