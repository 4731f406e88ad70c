"""How a command ends and what it draws, in real processes."""

import os
import pty
import signal
import subprocess
import sys

import pytest


def start(body, **streams):
    script = f"""
import click, time, warnings
from iree_spv.cli import common
@common.command("example")
def main():
    {body}
main([])
"""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.Popen([sys.executable, "-c", script], text=True, **streams)


def outcome(process):
    complaint = process.communicate(timeout=60)[1]
    return process.returncode, complaint


def test_ctrl_c():
    process = start(
        "import signal; signal.signal(2, signal.default_int_handler); click.echo(); time.sleep(60)"
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert outcome(process) == (130, "interrupted\n")


def test_a_reader_that_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    process = start("print('unread')", stdout=writer)
    os.close(writer)
    assert outcome(process) == (1, "")


def test_a_full_disk():
    with open("/dev/full", "w") as full:
        assert outcome(start("print(1)", stdout=full)) == (1, "error: No space left on device\n")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("bytearray(2**60)", 1, "error: out of host memory"),
        ("1 / 0", 1, "internal error at <string>:6: ZeroDivisionError"),
        ("warnings.warn('odd \\x1b[2J name')", 0, "warning: odd \\x1b[2J name\n"),
    ],
)
def test_one_message_and_no_traceback(body, status, words):
    code, complaint = outcome(start(body))
    assert (code, complaint[: len(words)]) == (status, words)


def test_progress_shows_on_a_terminal_alone(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    body = "with common.progress('working') as step: step and [step(k, 4) for k in (1, 2)]"
    assert outcome(start(body)) == (0, "")
    near, far = pty.openpty()
    assert start(body, stderr=far).communicate(timeout=60)[0] == ""
    os.close(far)
    assert b"working" in os.read(near, 65536)
    os.close(near)
