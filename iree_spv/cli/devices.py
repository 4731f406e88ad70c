"""`spv-run --list_devices`: what this machine has, and how to install what it lacks."""

from __future__ import annotations

import importlib.util

import click

from iree_spv import runtime, spirv
from iree_spv.cli import common
from iree_spv.errors import DeviceError
from iree_spv.target import target_names


def print_devices() -> bool:
    """Returns whether there is a device."""
    try:
        loader = runtime.loader_path()
        devices = runtime.list_devices()
    except DeviceError as error:
        devices = []
        common.say(f"error: {error}")
    else:
        rows = [
            [str(number), it.name, it.kind, it.driver, it.api_version, it.target.name]
            for number, it in enumerate(devices)
        ]
        common.print_table([">#", "device", "kind", "driver", "Vulkan", "target"], rows)
        click.echo(f"\nloader: {loader}")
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
