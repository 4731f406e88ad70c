"""`spv-run --list_devices` and `--write-agent`: the devices, and how to get what is missing."""

from __future__ import annotations

import importlib.util
import shlex
from pathlib import Path

import click

from iree_spv import runtime, spirv
from iree_spv.cli import common
from iree_spv.errors import DeviceError, Error
from iree_spv.target import target_names


def print_devices(remote: str | None) -> bool:
    """Returns whether there is a device."""
    try:
        place = f"loader: {runtime.loader_path()}" if remote is None else f"agent: {remote}"
        devices = runtime.list_devices(remote=remote)
    except DeviceError as error:
        devices = []
        common.say(f"error: {error}")
    else:
        rows = [
            [str(number), it.name, it.kind, it.driver, it.api_version, it.target.name]
            for number, it in enumerate(devices)
        ]
        common.print_table([">#", "device", "kind", "driver", "Vulkan", "target"], rows)
        click.echo(f"\n{common.printable(place)}")
    versions = spirv.tool_versions()
    for name, version in versions.items():
        click.echo(f"{name}: {version or 'missing'}")
    if not all(versions.values()):
        click.echo(f"  to compile, {spirv.INSTALL_TOOLS}")
    elif not spirv.supports_cooperative_matrix():
        click.echo(f"  too old for matrix units; {spirv.INSTALL_TOOLS}")
    has_onnx = importlib.util.find_spec("onnx")
    click.echo(
        "onnx: " + ("installed" if has_onnx else "missing; for .onnx files, pip install onnx")
    )
    click.echo(f"targets: {', '.join(target_names())}")
    return bool(devices)


def write_agent_project(folder: Path) -> None:
    """It replaces the files of an earlier agent, and no others."""
    from iree_spv.runtime.remote import project

    files = {folder / name: text.encode() for name, text in project.files().items()}
    taken = [path for path in files if path.exists()]
    if taken and folder / project.VERSION_FILE not in taken:
        raise Error(f"{taken[0]} exists, and is no agent's: name a new or an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    common.write_files(files)
    build = f"cmake -S {shlex.quote(str(folder))} -B build && cmake --build build"
    common.say(f"`{build}` gives build/spv-agent")
