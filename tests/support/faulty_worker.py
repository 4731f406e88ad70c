"""The tuner's worker with a made-up clock, and with faults for the candidates that a test names.

`python faulty_worker.py PLAN ...`: PLAN is a JSON file. Its "faults" give, for the first candidates
that any worker sees, "crash", "hang", "wrong" or "idle". The schedule in force takes 1 ms, and a
candidate "ratio" times as long. A dispatch with a key of "scale" in its name takes that factor too.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import filelock

from iree_spv.runtime import Executable
from iree_spv.tuning import worker

PLAN = Path(sys.argv[1])
plan = json.loads(PLAN.read_text())
real_run = Executable.run


def claim_number():
    for number in itertools.count():
        try:
            PLAN.with_name(f"claim-{number}").mkdir()
        except FileExistsError:
            continue
        return number


def is_candidate(executable):
    return executable.bundle.function == "candidate"


def run(self, arrays):
    fault = dict(enumerate(plan["faults"])).get(claim_number()) if is_candidate(self) else None
    if fault == "crash":
        os._exit(9)
    if fault == "hang":
        time.sleep(600)
    if fault == "idle":  # As if the kernel stored nothing.
        self._launches = []
    results = real_run(self, arrays)
    if fault == "wrong":
        results[0].flat[-1] += 1 / 256
    return results


def profile(self, arrays):
    name = self.bundle.dispatches[0].name
    scale = next((factor for part, factor in plan["scale"].items() if part in name), 1)
    return [1e-3 * scale * (plan["ratio"] if is_candidate(self) else 1)]


Executable.run, Executable.profile = run, profile
with filelock.FileLock(PLAN.with_name(f"alive-{os.getpid()}")):
    worker.main()
