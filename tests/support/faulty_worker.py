"""The tuner's worker with a made-up clock, and with faults for the candidates that a test names.

`python faulty_worker.py PLAN ...`: PLAN is a JSON file. Its "faults" give, for the first distinct
candidates, "crash", "hang", "wrong", "idle" or "slow". A rule's kernel takes 1 ms. A
candidate's or an entry's takes "ratio" times as long when alone, and "in_match" times in the whole
program. A dispatch with a key of "scale" in its name takes that factor too.
"""

import hashlib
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
real_run, real_load = Executable.run, worker.Server._load
claiming = filelock.FileLock(PLAN.with_name("claims.lock"))


def claim(dispatch):
    """The kernel's number among the candidates, which outlives this process."""
    path, key = PLAN.with_name("claims"), hashlib.sha256(dispatch.spirv).hexdigest()
    with claiming:
        keys = list(dict.fromkeys([*(path.read_text().split() if path.exists() else []), key]))
        path.write_text(" ".join(keys))
    return keys.index(key)


def fault_of(bundle):
    if bundle.function == "candidate" and plan["faults"]:
        return dict(enumerate(plan["faults"])).get(claim(bundle.dispatches[0]))
    return None


def load(self, key):
    held = self._held[key]
    for pipeline in (it.result() for it in held.pipelines.values()):
        if pipeline.first_seconds is None:
            pipeline.compile_seconds = 9 if fault_of(held.bundle) == "slow" else 0.1
    return real_load(self, key)


def run(self, arrays):
    fault = fault_of(self.bundle)
    if fault == "idle":  # As if the kernel stored nothing.
        self._latest.launches = []
        vars(self._latest).pop("commands", None)
    results = real_run(self, arrays)
    if fault == "wrong":
        results[0].flat[-1] += 1 / 256
    return results


def seconds(bundle):
    """What a split reduction adds takes no time."""
    if bundle.function != "program":
        return [time_of(bundle.dispatches[0], plan["ratio"])] + [0] * len(bundle.dispatches[1:])
    return [time_of(it, plan.get("in_match", plan["ratio"])) for it in bundle.dispatches]


def time_of(dispatch, ratio):
    if "_combine" in dispatch.name:
        return 0
    scale = next((factor for part, factor in plan["scale"].items() if part in dispatch.name), 1)
    return 1e-3 * scale * (ratio if dispatch.config_source == "configs" else 1)


def profile(self, arrays):
    fault = fault_of(self.bundle)
    if fault == "crash":
        os._exit(9)
    if fault == "hang":
        time.sleep(600)
    return seconds(self.bundle)


Executable.run, Executable.profile, worker.Server._load = run, profile, load
Executable.device_seconds = lambda self, *_: sum(seconds(self.bundle))
with filelock.FileLock(PLAN.with_name(f"alive-{os.getpid()}")):
    worker.main()
