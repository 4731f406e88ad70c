"""The offline kit: a folder that runs tools/gpu-check with only Python, NumPy and a driver."""

from __future__ import annotations

import lzma
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

import iree_spv
from tools import drivers
from tools.bench import contenders, model, ncnn_net
from tools.bench.real_models import REAL_MODELS

MAX_BYTES = 53 * 2**20
_XZ_WINDOW = 2**24  # Longer than a real model's file.
_PROJECT = ("iree_spv", "launch_configs", "tools", "tests/cases")
_LOADERS = ("libvulkan.so.1", "libEGL.so.1", "libGLdispatch.so.0")  # NVIDIA's driver opens EGL.
_SPIRV_TOOLS = (
    "bin/spirv-as",
    "bin/spirv-val",
    "lib/libSPIRV-Tools.so",
    "lib/libstdc++.so.6",
    "lib/libgcc_s.so.1",
)
_GLIBC_VERSIONS = range(17, 29)  # Wheels for these load wherever Debian's loaders do.


def pack(folder: Path, python: str | None, networks: Sequence[str]) -> None:
    """Write the kit for a version of Python, such as "3.12", on this kind of processor."""
    python = python or "{}.{}".format(*sys.version_info)
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", python):
        raise iree_spv.Error(f"--python takes a version from 3.11 on, such as 3.12, not {python!r}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise iree_spv.Error(f"{str(folder)!r} is not an empty folder: remove it or name another")
    with tempfile.TemporaryDirectory() as scratch:  # A failure leaves no half kit.
        kit = Path(scratch, "kit")
        for part in _PROJECT:
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(drivers.ROOT / part, kit / "project" / part, ignore=ignored)
        _pack_native(kit / "native.tar.gz", Path(scratch))
        _download_wheels(kit / "wheels", python)
        _pack_models(kit / "models.tar.xz", networks, Path(scratch))
        (kit / "python-version").write_text(python)
        shutil.copy(Path(__file__).with_name("kit_run.sh"), kit / "run")
        size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
        if size > MAX_BYTES:
            raise iree_spv.Error(f"the kit would take {size:,} bytes, more than {MAX_BYTES:,}")
        shutil.copytree(kit, folder, dirs_exist_ok=True)
    click.echo(f"{size / 2**20:.1f} MiB for Python {python}; copy the folder and start its `run`")


def _pack_native(archive: Path, scratch: Path) -> None:
    """spirv-tools get a prefix of their own, so that nothing else loads their libstdc++."""
    triple = f"usr/lib/{platform.machine()}-linux-gnu"
    with tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as tar:
        for name in _SPIRV_TOOLS:
            if not (drivers.MESA / name).exists():
                raise iree_spv.Error("packing needs conda-forge's spirv-tools: install micromamba")
            stripped = scratch / "stripped"  # Nine tenths of libstdc++ are for debuggers.
            contenders.run(
                ["strip", "--strip-debug", "-o", str(stripped), str(drivers.MESA / name)]
            )
            tar.add(stripped, f"spirv-tools/{name}")
        for name in _LOADERS:
            paths = [root / triple / name for root in (Path("/"), drivers.DEBIAN)]
            if not (found := next(filter(Path.exists, paths), None)):
                raise iree_spv.Error(f"packing needs {name}: install libvulkan1 and libegl1")
            tar.add(found, f"loaders/{name}")


def _download_wheels(folder: Path, python: str) -> None:
    project = tomllib.loads((drivers.ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["onnx"]
    platforms = [f"--platform=manylinux_2_{n}_{platform.machine()}" for n in _GLIBC_VERSIONS]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", *platforms, f"--dest={folder}"]
    command.append(f"--platform=manylinux2014_{platform.machine()}")
    for words in (needed, ["--no-deps", "ncnn"]):  # What ncnn requires serves only its model zoo.
        done = subprocess.run([*command, *words], capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
            raise iree_spv.Error(f"pip got no wheels for Python {python}: {' '.join(errors)}")
    for wheel in folder.glob("numpy-*"):  # PyTorch is built against the machine's own.
        wheel.unlink()


def _pack_models(archive: Path, names: Sequence[str], scratch: Path) -> None:
    """onnxruntime and ncnn's converter are too large for the kit, so their results travel instead.

    A real model's files follow each other in one xz stream, which holds their weights once.
    """
    dictionary = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": _XZ_WINDOW}]
    with (
        lzma.open(archive, "wb", filters=dictionary) as stream,
        tarfile.open(fileobj=stream, mode="w") as tar,
    ):
        for name in names:
            if real := REAL_MODELS.get(name):
                tar.add(real.path, real.file)
            for for_gpu in (True, False):
                network = replace(model.network(name, scratch, for_gpu), stored=None)
                stem = model.stored_stem(scratch / "stored", name, for_gpu)
                stem.parent.mkdir(exist_ok=True)
                network.store_answer(stem)
                if real:
                    ncnn_net.convert_model(network.path, network.image.shape, stem)
                for suffix in (".npy", ".param", ".bin") if real else (".npy",):
                    tar.add(stem.with_suffix(suffix), stem.name + suffix)
                network.path.unlink()
