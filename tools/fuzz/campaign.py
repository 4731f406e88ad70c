"""Deal seeds out to worker processes and gather what they find, their own deaths included."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tools import drivers
from tools.fuzz.worker import RECORD

JUDGES = (*drivers.NAMES, "interpreter", "iree")
_EVERY = {"interpreter": 5, "iree": 50}  # One seed in so many goes to these too.
_EVERY_DRIVER = 20
_CHUNK = 200


@dataclass(frozen=True)
class Finding:
    judge: str
    seed: int
    outcome: str  # A verdict's, or "died", or "message".
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome not in ("right", "refused")


def share(judge: str, seeds: Sequence[int]) -> list[int]:
    """Each seed goes to one driver, in turn, and some go to other judges as well."""
    if judge in _EVERY:
        return [seed for seed in seeds if seed % _EVERY[judge] == 0]
    turn = drivers.NAMES.index(judge)
    return [s for s in seeds if s % len(drivers.NAMES) == turn or s % _EVERY_DRIVER == 0]


def run(work: dict[str, list[int]], validate: bool, jobs: int = 1) -> Iterator[Finding]:
    """A finding for each seed of each judge, and one more for each message of the layer."""
    chunks = [
        (judge, seeds[start : start + _CHUNK])
        for judge, seeds in work.items()
        for start in range(0, len(seeds), _CHUNK)
    ]
    with ThreadPoolExecutor(jobs) as pool:
        for findings in pool.map(lambda chunk: _run_chunk(chunk[0], chunk[1], validate), chunks):
            yield from findings


def read_output(judge: str, seeds: Sequence[int], output: str, status: int) -> list[Finding]:
    """What a worker's output says. A driver or the layer has no other reason to print."""
    findings: list[Finding] = []
    before, *records = output.split("\n" + RECORD)
    seed, messages = seeds[0], [(seeds[0], before)]
    for record in records:
        line, _, rest = record.partition("\n")
        seed, outcome, detail = json.loads(line)
        messages.append((seed, rest))
        if outcome != "begun":
            findings.append(Finding(judge, seed, outcome, detail))
    if status:
        findings.append(Finding(judge, seed, "died", f"status {status}\n{messages.pop()[1]}"))
    return findings + [Finding(judge, s, "message", text) for s, text in messages if text.strip()]


def _run_chunk(judge: str, seeds: list[int], validate: bool) -> list[Finding]:
    settings = {
        "PATH": os.pathsep.join((str(drivers.MESA / "bin"), os.environ["PATH"])),
        "OPENBLAS_NUM_THREADS": "1",
        "MESA_SHADER_CACHE_DISABLE": "true",  # No shader comes twice.
    }
    if validate and judge in drivers.NAMES:
        settings |= drivers.validation_settings(judge)
    findings: list[Finding] = []
    while seeds:
        done = subprocess.run(
            [sys.executable, "-m", "tools.fuzz.worker", judge, *map(str, seeds)],
            env=os.environ | settings,
            cwd=drivers.ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        findings += read_output(judge, seeds, done.stdout, done.returncode)
        if RECORD not in done.stdout:  # It cannot even start.
            break
        seen = {finding.seed for finding in findings}
        seeds = [seed for seed in seeds if seed not in seen]
    return findings
