"""The agent under ASan and UBSan, on the requests of real programs with one of them damaged.

Most keep a right checksum, so that they reach the checks behind it. The description of a shader is
only ever cut or lengthened: no one but the driver can tell whether it fits its code.
"""

import collections
import io
import random
import shlex

import pytest

import iree_spv
from iree_spv import Dim
from iree_spv.bundle.c_tables import tables_of
from iree_spv.runtime.remote import channel, messages, project
from iree_spv.runtime.remote.channel import Channel, Fault
from iree_spv.runtime.remote.messages import Kind
from tests.support import agents, c_programs
from tests.support.fully_convolutional import Net, image

SHAPE, SIDE = (1, 2, 6, 6), Dim(2, 12, typical=6)
NUMBERS = (0, 1, 2, 3, 17, 255, 256, -1, -2, -40, 2**31 - 1, 2**32 - 1, 2**32, 2**62, -(2**63))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    source = agents.write(tmp_path_factory.mktemp("sanitized"))
    flags = ["-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    c_programs.build("cc", *flags, *source.glob("*.c"), "-o", source / "spv-agent")
    # Without this, ASan ends a process that asks for too much memory.
    return f"env ASAN_OPTIONS=allocator_may_return_null=1 {agents.command(source / 'spv-agent')}"


def recorded(command, monkeypatch):
    """The requests that open a device and fill it, those of each run, and the shaders in them."""
    sent, call, runs, shaders = [], Channel.call, [], []
    with monkeypatch.context() as patch:
        patch.setattr(Channel, "call", lambda it, *rest: sent.append(rest) or call(it, *rest))
        with iree_spv.open_device(remote=command, robust=True) as device:
            for shape, options in (
                ((1, 2, "h", "w"), {"shapes": [(1, 2, SIDE, SIDE)]}),
                ((1, 2, "h", "w"), {"patch": (4, 4)}),
                (SHAPE, {"target": ["swiftshader", "vulkan-baseline"]}),
            ):
                n, start = Net(), len(sent)
                source = n.model(n.conv("x", 2, 2, 1), inputs={"x": shape})
                with iree_spv.compile(source, device=device, **options) as program:
                    program(image(*SHAPE)), program.profile(image(*SHAPE))
                    setups = [it for own in tables_of(program._bundle) for it in own.setups]
                    shaders += [b"".join(messages.encode(r)) for it in setups for r in it.shaders]
                run = [it for it in sent[start:] if it[0] >= Kind.LOAD]
                end = next(k for k, (kind, _) in enumerate(run) if kind == Kind.FORGET)
                runs.append([*run[:end], (Kind.POISON, run[end][1]), run[end]])
    return [it for it in sent if it[0] < Kind.LOAD], runs, shaders


def damaged(rng, kind, body, shaders):
    if not body or kind == Kind.COMPILE or rng.random() < 0.1:
        return rng.choice([body[: rng.randrange(len(body) + 1)][:-1], body + rng.randbytes(9)])
    spared = [range(at - 8, at + len(it)) for it in shaders if (at := body.find(it)) >= 0]
    while True:
        at = rng.randrange(len(body) - 7)
        old = int.from_bytes(body[at : at + 8], "little", signed=True)
        # Texts leave the numbers unaligned. A small one that begins here is likely a real one.
        is_number = -300 < old < 2**32 and (old % 256 or not old) and body[at - 1] in (0, 255)
        if (at == 0 or is_number or rng.random() < 0.02) and not any(at in it for it in spared):
            new = rng.choice([*NUMBERS, old + 1, old - 1, old ^ 1 << rng.randrange(12)] * 2)
            if new != old:
                return body[:at] + (new % 2**64).to_bytes(8, "little") + body[at + 8 :]


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_the_agent_stays_clean(sanitized, monkeypatch, count):
    setup, runs, shaders = recorded(sanitized, monkeypatch)
    rng, outcomes = random.Random(count), collections.Counter()
    for _ in range(count // 100):
        agent = Channel(shlex.split(sanitized), project.version())
        for request in setup:
            agent.call(*request)
        for _ in range(99):
            requests = rng.choice(runs) if rng.random() < 0.85 else [rng.choice(setup)]
            victim = rng.choice([0, rng.randrange(len(requests))])
            for number, (kind, body) in enumerate(requests):
                if number == victim and rng.random() < 0.03 and kind != Kind.COMPILE:
                    kind = rng.choice([it for it in range(20) if it not in (kind, Kind.FORGET)])
                elif number == victim:
                    body = damaged(rng, kind, body, shaders)
                try:
                    agent.call(kind, body)
                    outcomes["done"] += number == victim
                except Fault as fault:
                    assert fault.verdict == "refused", (kind, body, fault)
                    outcomes["refused"] += number == victim
        assert damaged_frame_ends(agent, rng, rng.choice(runs)[0])
    print(outcomes)
    assert outcomes["refused"] > count / 2 and outcomes["done"] > count / 20


def damaged_frame_ends(agent, rng, request):
    """Whether it says so and ends in good order, with nothing leaked."""
    channel.write_frame(frame := io.BytesIO(), *request)
    data = bytearray(frame.getvalue())
    data[rng.randrange(rng.choice([20, len(data)]))] ^= 1 << rng.randrange(8)
    agent.process.stdin.write(data)
    outcome, message = channel.read_frame(agent.process.stdout)
    status = agent.process.wait()
    assert "Sanitizer" not in (last_words := agent.stop()), last_words
    return (outcome, status) == (channel.ENDED, 1) and b"damaged" in message
