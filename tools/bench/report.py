"""The device under test, and results as lines of a table and as JSON."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import click

import iree_spv
from iree_spv import spirv
from iree_spv.cli import common
from iree_spv.runtime import DeviceInfo
from iree_spv.runtime import drivers as runtime_drivers
from tools import drivers
from tools.bench import contenders, race
from tools.bench.contenders import OURS, Settings

_PACKAGES = (
    "iree_spv",
    "numpy",
    "onnx",
    "onnxruntime",
    "ncnn",
    "ai-edge-litert",
    "iree-base-compiler",
    "torch",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)

_CLOCKED = (OURS, "cuDNN")

driver_option = click.option(
    "--driver", metavar="NAME", help=f"{', '.join(drivers.NAMES)} or an ICD file; else the best."
)


def choose_device(driver: str | None, selector: str | None = None) -> DeviceInfo:
    """From now on this process and its children, peers included, see the chosen driver."""
    if driver is None:
        device = iree_spv.open_device(selector)
        os.environ.update(runtime_drivers.environment(runtime_drivers.origin(device.physical)[0]))
        return device.info
    path = drivers.find(driver) if driver in drivers.NAMES else Path(driver)
    if path is None or not path.is_file():
        raise iree_spv.Error(
            f"no driver {driver!r}: tools/test installs {', '.join(drivers.NAMES)}"
        )
    os.environ["VK_DRIVER_FILES"] = os.environ["VK_ICD_FILENAMES"] = str(path.resolve())
    return iree_spv.open_device(selector).info


def contenders_among(peers: Sequence[str], settings: Settings) -> tuple[list[str], dict[str, str]]:
    """This project and the peers that can take part; and why each of the others cannot."""
    absent = {name: why for name in peers if (why := contenders.absence(name, settings))}
    for name, why in absent.items():
        click.echo(f"{name} is left out: {why}")
    return [OURS, *(name for name in peers if name not in absent)], absent


def matching(names: Sequence[str], only: Sequence[str]) -> list[str]:
    """The names that `--only` selects."""
    patterns = ",".join(only or ["*"]).split(",")
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise click.UsageError(f"nothing is like {pattern!r}: choose from {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, it) for it in patterns)]


def describe_machine(device: DeviceInfo) -> dict[str, Any]:
    processor, versions = platform.machine(), {}
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    click.echo(f"{device.name}, {device.driver}; {os.cpu_count()} cores of {processor}")
    target = device.target
    return {
        "format_version": 1,
        "device": {
            "name": device.name,
            "kind": device.kind,
            "driver": device.driver,
            "api_version": device.api_version,
            "cores": target.cores,
            "subgroup_size": target.subgroup_size,
            "max_shared_bytes": target.max_shared_bytes,
            "features": sorted(target.features),
            "matrix_shapes": [
                f"{it.m}x{it.n}x{it.k} {it.operand} to {it.accumulator}"
                for it in target.matrix_shapes
            ],
        },
        "target": device.target.name,
        "processor": processor,
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version(), **spirv.tool_versions(), **versions},
    }


def figure(value: float | None, spelling: str, scale: float = 1.0) -> str:
    return "-" if value is None else format(value * scale, spelling)


def print_line(name: str, cells: Sequence[str]) -> None:
    """A line at a time, as a run takes minutes."""
    click.echo(f"{common.printable(name):<30}" + "".join(f"{cell:>12}" for cell in cells))


def print_header(title: str, names: Sequence[str]) -> None:
    """Whole calls first, then the times by the device's clock of those that have one."""
    clocked = [name for name in names if name in _CLOCKED]
    cells = [*(f"{name} ms" for name in names), "ratio", "device ms"]
    cells += ["cuDNN dev.", "dev. ratio"] * (len(clocked) > 1)
    click.echo()
    print_line(title, [*cells, "GFLOP/s", "error", "matrices"])


def print_race(name: str, entries: dict[str, race.Entry], flops: int) -> None:
    ours = entries[OURS]
    clocked = [entry for contender, entry in entries.items() if contender in _CLOCKED]
    cells = [figure(entry.seconds, ".2f", 1e3) for entry in entries.values()]
    cells += [figure(race.ratio(entries), ".2f")]
    cells += [figure(entry.device_seconds, ".4f", 1e3) for entry in clocked]
    cells += [figure(race.ratio(entries, "device_seconds"), ".2f")] * (len(clocked) > 1)
    cells += [figure(ours.seconds and flops / ours.seconds, ".1f", 1e-9), figure(ours.error, ".1e")]
    print_line(name, [*cells, {True: "yes", False: "no", None: "-"}[ours.matrix_units]])
    for contender, entry in entries.items():
        if entry.note:
            click.echo(f"  {contender}: {common.printable(entry.note)}")


def write_json(report: dict[str, Any], path: str | None) -> None:
    if path:
        text = json.dumps(report, indent=1, default=vars)
        common.write_files({Path(path): f"{text}\n".encode()})
