"""Contenders for the benchmark that go wrong in each way. Its worker processes import them."""

import os
import signal

from tools.bench.contenders import Ready


def right(workload, settings, scratch):
    return Ready(workload.answer, lambda result: result)


def wrong(workload, settings, scratch):
    return Ready(workload.answer, lambda result: result + 1)


def crashing(workload, settings, scratch):
    return Ready(lambda: os.kill(os.getpid(), signal.SIGKILL), lambda result: result)


def refusing(workload, settings, scratch):
    raise ValueError("cannot do this")
