"""The device under test, and results as lines of a table and as JSON."""

from __future__ import annotations

import contextlib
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
from iree_spv.cli import common
from iree_spv.runtime import DeviceInfo
from tools import drivers
from tools.bench import race
from tools.bench.contenders import OURS

driver_option = click.option(
    "--driver", metavar="NAME", help=f"{', '.join(drivers.NAMES)} or an ICD file; else the best."
)


def choose_device(driver: str | None, selector: str | None = None) -> DeviceInfo:
    """From now on this process and its children, peers included, see the chosen driver."""
    if driver is None:
        driver = iree_spv.open_device(selector).target.name
        if driver != "swiftshader" or "VK_DRIVER_FILES" in os.environ:
            return iree_spv.open_device(selector).info  # The peers find it as we did.
    path = drivers.find(driver) if driver in drivers.NAMES else Path(driver)
    if path is None or not path.is_file():
        raise iree_spv.Error(
            f"no driver {driver!r}: tools/test installs {', '.join(drivers.NAMES)}"
        )
    os.environ["VK_DRIVER_FILES"] = os.environ["VK_ICD_FILENAMES"] = str(path.resolve())
    return iree_spv.open_device(selector).info


def describe_machine(device: DeviceInfo) -> dict[str, Any]:
    processor, versions = platform.machine(), {}
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in ("iree_spv", "ncnn", "iree-base-compiler", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    click.echo(f"{device.name}, {device.driver}; {os.cpu_count()} cores of {processor}")
    return {
        "format_version": 1,
        "device": {"name": device.name, "kind": device.kind, "driver": device.driver},
        "target": device.target.name,
        "processor": processor,
        "cores": os.cpu_count(),
        "versions": versions,
    }


def figure(value: float | None, spelling: str, scale: float = 1.0) -> str:
    return "-" if value is None else format(value * scale, spelling)


def print_line(name: str, cells: Sequence[str]) -> None:
    """A line at a time, as a run takes minutes."""
    click.echo(f"{common.printable(name):<30}" + "".join(f"{cell:>12}" for cell in cells))


def print_header(title: str, names: Sequence[str]) -> None:
    click.echo()
    print_line(title, [*(f"{name} ms" for name in names), "ratio", "device ms", "GFLOP/s", "error"])


def print_race(name: str, entries: dict[str, race.Entry], flops: int) -> None:
    ours = entries[OURS]
    cells = [figure(entry.seconds, ".2f", 1e3) for entry in entries.values()]
    cells += [figure(race.ratio(entries), ".2f"), figure(ours.device_seconds, ".3f", 1e3)]
    cells += [figure(ours.seconds and flops / ours.seconds, ".1f", 1e-9), figure(ours.error, ".1e")]
    print_line(name, cells)
    for contender, entry in entries.items():
        if entry.note:
            click.echo(f"  {contender}: {common.printable(entry.note)}")


def write_json(report: dict[str, Any], path: str | None) -> None:
    if path:
        text = json.dumps(report, indent=1, default=vars)
        common.write_files({Path(path): f"{text}\n".encode()})
