"""Whatever goes wrong between the host and the agent ends in one clear error."""

import os
import signal
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv.cli import run
from iree_spv.runtime.remote import channel, project
from tests.support import agents, c_programs, needs
from tests.support.programs import elementwise

ONES = np.ones((2, 2), np.float32)


def test_a_banner_is_passed_over(agent, tmp_path):
    text = f"echo 'Welcome to spv-agent 7'; printf 'no newline'; exec {agents.command(agent)}"
    program = iree_spv.compile(elementwise(), remote=agents.script(tmp_path / "run", text))
    assert (program(ONES, ONES) == 2).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo 'no route to the board' >&2; exit 255", "status 255: no route to the board"),
        ("echo 'device offline'", "started no spv-agent, .*status 0: device offline"),
        ("yes", "prints much"),
        ("sleep 600", "gave no answer"),
        (r"printf '\0spv-agent 0123\n'; cat", "version '0123', not .*--write-agent"),
        (r"printf '\0spv-agent {version}\r\n'; cat", "has a terminal"),
        (r"printf '\0spv-agent {version}\nLast login: on Monday'; cat", "mixes other output"),
        ("dd bs=1 count=100 2>/dev/null | {agent}", "cut short"),
        ("{agent} | dd bs=1 count=300 2>/dev/null; exit 3", "ended with status|gave no answer"),
        ("(printf 'typed by a profile script'; cat) | {agent}", "arrived damaged"),
        ("env VK_DRIVER_FILES=/none.json VK_ICD_FILENAMES=/none.json {bare}", "no driver there"),
    ],
)
def test_a_command_that_fails_says_how(agent, tmp_path, monkeypatch, text, message):
    if "no answer" in message:
        monkeypatch.setattr(channel, "START_SECONDS", 0.5)
        monkeypatch.setattr(channel, "PATIENCE", 0.5)
    words = {"agent": agents.command(agent), "bare": f"'{agent}'", "version": project.version()}
    with pytest.raises(iree_spv.Error, match=message):
        iree_spv.open_device(remote=agents.script(tmp_path / "run", text.format(**words)))


def test_no_shell_sees_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(iree_spv.Error, match=r"status 0: \$HOME ; touch a > b two  words"):
        iree_spv.open_device(remote="echo $HOME ; touch a > b 'two  words'")
    with pytest.raises(iree_spv.Error, match=r"cannot start `no-such-program 'x y'`.*check"):
        iree_spv.list_devices(remote="no-such-program 'x y'")
    for command in ("~/spv-agent", "$HOME/spv-agent", "A=1 spv-agent"):
        with pytest.raises(iree_spv.Error, match="no shell reads it"):
            iree_spv.list_devices(remote=command)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "status -9"), (signal.SIGSTOP, "no answer")]
)
def test_a_lost_agent_costs_one_call(agent, fault, message):
    with iree_spv.open_device(remote=agents.command(agent)) as device:
        program = iree_spv.compile(elementwise(), device=device)
        program(ONES, ONES)
        lost = device._agent.channel
        lost.patience = 0.5
        os.kill(lost.process.pid, fault)
        with pytest.raises(iree_spv.Error, match=f"SwiftShader.*{message}"):
            program(ONES, ONES)
        assert lost.process.returncode == -9
        assert (program(ONES, 2 * ONES) == 3).all()
    with pytest.raises(iree_spv.Error, match="is closed"):
        program(ONES, ONES)


def test_the_project_replaces_only_an_agents_files(tmp_path):
    agents.write(agents.write(tmp_path / "agent"))
    (tmp_path / "CMakeLists.txt").write_text("mine")
    done = CliRunner().invoke(run.main, ["--write-agent", str(tmp_path)])
    assert done.exit_code == 1 and (tmp_path / "CMakeLists.txt").read_text() == "mine"


@pytest.mark.parametrize("other", ["a.onnx", "--check", "--device=0", "--target=all", "--no-cache"])
def test_a_flag_that_stops_refuses_what_it_would_ignore(tmp_path, other):
    for flag in (f"--write-agent={tmp_path}", "--list-devices"):
        done = CliRunner().invoke(run.main, [flag, other])
        assert done.exit_code == 2 and "does not take" in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_agent_links_to_libc_alone_and_takes_no_socket_from_it(agent):
    def listing(*command):
        return subprocess.run([needs.program(command[0]), *command[1:], agent], capture_output=True)

    assert listing("readelf", "-d").stdout.count(b"(NEEDED)") == 1
    used = {line.split()[-1].split(b"@")[0] for line in listing("nm", "-u").stdout.splitlines()}
    assert b"dlopen" in used and not used & {b"socket", b"open", b"creat", b"system", b"popen"}


@pytest.mark.parametrize(
    "compiler",
    [
        "aarch64-linux-gnu-gcc",
        pytest.param("arm-linux-gnueabihf-gcc", marks=pytest.mark.exhaustive),
    ],
)
def test_the_agent_builds_for_arm(tmp_path, compiler):
    source = agents.write(tmp_path / "source")
    flags = ["-std=c99", *c_programs.STRICT, "-idirafter", "/usr/include"]
    c_programs.build(compiler, *flags, *source.glob("*.c"), "-o", tmp_path / "spv-agent")
    machine = int.from_bytes((tmp_path / "spv-agent").read_bytes()[18:20], "little")
    assert machine == (183 if "aarch64" in compiler else 40)
