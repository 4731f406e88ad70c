"""Converts between a Bundle and its files: manifest.json, the shaders and the weights."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iree_spv.bundle.model import (
    OFFSET_ALIGNMENT,
    Binding,
    Buffer,
    Bundle,
    Copies,
    CutAxis,
    CutPort,
    DispatchCommand,
    DispatchRows,
    Patching,
    Ranges,
    Shader,
)
from iree_spv.bundle.requirements import requirements_of
from iree_spv.bundle.table import Range
from iree_spv.bundle.verify import verify
from iree_spv.counts import Count
from iree_spv.dtypes import DType
from iree_spv.errors import BundleError
from iree_spv.index import round_up
from iree_spv.schemas import first_fault, format_json
from iree_spv.target import MatrixShape

FORMAT = "iree_spv bundle"
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
SCHEMA_PATH = Path(__file__).with_name("manifest.schema.json")

_MOST_SHADER_BYTES = 2**26
_BRIEF = ("axes", "bindings", "buffers", "counts", "dims", "launches", "matrix_shapes", "weights")

Json = dict[str, Any]
Chunks = Iterable[bytes | memoryview]


def format_version(bundle: Bundle) -> int:
    """The lowest that holds the bundle."""
    if bundle.copies or bundle.counts or bundle.ranges or _lists_variants(bundle):
        return 3
    return 2 if bundle.patching else 1


def _lists_variants(bundle: Bundle) -> bool:
    return bool(bundle.weights or bundle.alternatives)


def weight_offsets(buffers: Sequence[Buffer]) -> dict[int, int]:
    """Where each constant, by its buffer's index, starts in the weights file."""
    offsets, position = {}, 0
    for index, buffer in enumerate(buffers):
        if buffer.kind == "constant":
            offsets[index] = position
            position += slot_bytes(buffer)
    return offsets


def slot_bytes(buffer: Buffer) -> int:
    """What a constant takes of the weights file."""
    return round_up(buffer.size_bytes, OFFSET_ALIGNMENT)


def file_contents(bundle: Bundle) -> dict[str, Chunks]:
    """Every file but the manifest. The weights come a constant at a time."""
    stored = bundle.weights or bundle.buffers

    def weights() -> Iterator[bytes | memoryview]:
        for buffer in stored:
            if (data := buffer.data) is not None:
                dense = np.ascontiguousarray(data, data.dtype.newbyteorder("="))
                yield dense.reshape(-1).view(np.uint8).data
                yield bytes(slot_bytes(buffer) - data.nbytes)

    files: dict[str, Chunks] = {WEIGHTS: weights()} if weight_offsets(stored) else {}
    for shader in bundle.stored_shaders:
        files[f"{shader.name}.spv"] = [shader.spirv]
        files[f"{shader.name}.spvasm"] = [shader.assembly.encode(errors="backslashreplace")]
    return files


def encode(bundle: Bundle, files: Mapping[str, Json]) -> bytes:
    """The manifest, given the size and the checksum of each file."""
    shaders = {shader: index for index, shader in enumerate(bundle.stored_shaders)}

    def placed(buffers: Sequence[Buffer], are_stored: bool) -> list[Json]:
        offsets = weight_offsets(buffers) if are_stored else {}
        return [
            _fields(it, "data") | {"size_bytes": it.size_bytes, "weights_offset": offsets.get(k)}
            for k, it in enumerate(buffers)
        ]

    def listed(dispatches: Iterable[DispatchCommand]) -> list[Json]:
        return [
            _fields(it, *["push_constants"] * (not it.push_constants))
            | {"shader": shaders[it.shader]}
            for it in dispatches
        ]

    def entry(variant: Bundle) -> Json:
        copies = variant.copies
        optional = {
            "patching": variant.patching,
            "counts": variant.counts,
            "copies": copies and _fields(copies) | {"dispatches": listed(copies.dispatches)},
            "ranges": variant.ranges,
            "packing": listed(variant.packing),
        }
        return {
            "target": variant.target,
            "requirements": requirements_of(variant),
            "buffers": placed(variant.buffers, not variant.weights),
            "dispatches": listed(variant.dispatches),
        } | {key: value for key, value in optional.items() if value}

    manifest: Json = {
        "format": FORMAT,
        "format_version": format_version(bundle),
        "function": bundle.function,
    }
    if _lists_variants(bundle):
        manifest["weights"] = placed(bundle.weights, True)
        manifest["variants"] = [entry(it) for it in bundle.variants]
    else:
        manifest |= entry(bundle)
    manifest["shaders"] = [
        _fields(shader, "spirv", "assembly")
        | {"spirv": f"{shader.name}.spv", "assembly": f"{shader.name}.spvasm"}
        for shader in shaders
    ]
    return seal(_plain(manifest | {"files": files}))


def seal(manifest: Json) -> bytes:
    """The manifest's text, with the checksum of its own contents."""
    return (format_json(manifest | {"checksum": checksum(manifest)}, _BRIEF) + "\n").encode()


def checksum(manifest: Json) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _fields(record: Any, *left_out: str) -> Json:
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if name not in left_out}


def _plain(value: Any) -> Any:
    """`value` as JSON would give it back."""
    match value:
        case DType():
            return value.value
        case np.generic():
            return value.item()
        case frozenset():
            return sorted(value)
        case list() | tuple():
            return [_plain(item) for item in value]
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
    return _plain(_fields(value)) if dataclasses.is_dataclass(value) else value


def decode(text: bytes, read: Callable[[str, int], bytes]) -> Bundle:
    """The checked bundle. `read(name, most)` gives a file unless it has over `most` bytes."""
    manifest = _parse(text)

    def file(name: str, most: int) -> bytes:
        if name not in manifest["files"]:
            raise BundleError(f"{MANIFEST} has no checksum for {name!r}")
        entry = manifest["files"][name]
        data = read(name, min(entry["size"], most))
        if len(data) != entry["size"] or hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise BundleError(f"{name!r} is cut off or altered")
        return data

    names = [entry["name"] for entry in manifest["shaders"]]
    used = dict.fromkeys(
        entry["shader"]
        for it in _variants(manifest)
        for own in (it["dispatches"], it.get("copies", {}).get("dispatches"), it.get("packing"))
        for entry in own or ()
    )
    if list(used) != list(range(len(set(names)))) or len(used) != len(names):
        raise BundleError(
            "the shaders are not those that the dispatches use, in order of first use"
        )
    bundle = _bundle(manifest, file)
    if (version := manifest["format_version"]) != format_version(bundle):
        raise BundleError(f"it is not what format version {version} holds")
    verify(bundle)
    # Other programs trust what the manifest derives: sizes, offsets, file names, requirements.
    derived = json.loads(encode(bundle, manifest["files"]))
    pairs = zip([derived, *_variants(derived)], [manifest, *_variants(manifest)], strict=True)
    for ours, stated in pairs:
        for section in ("requirements", "buffers", "shaders", "weights"):
            if ours.get(section) != stated.get(section):
                raise BundleError(f"the {section} in {MANIFEST} contradict the rest of it")
    return bundle


def to_parts(bundle: Bundle) -> dict[str, Chunks]:
    """Every file, for a store that checks them itself."""
    return file_contents(bundle) | {MANIFEST: [encode(bundle, {})]}


def from_parts(parts: Mapping[str, bytes]) -> Bundle:
    """Undoes `to_parts`, and checks nothing."""
    return _bundle(json.loads(parts[MANIFEST]), lambda name, _: parts[name])


def _variants(manifest: Json) -> list[Json]:
    """A manifest that lists none is its one variant."""
    return list(manifest.get("variants", [manifest]))


def _bundle(manifest: Json, file: Callable[[str, int], bytes]) -> Bundle:
    shaders = [_shader(entry, file) for entry in manifest["shaders"]]
    weights = _with_contents(manifest.get("weights", ()), file)

    def listed(entries: Iterable[Json]) -> tuple[DispatchCommand, ...]:
        return tuple(_dispatch(entry, shaders) for entry in entries)

    def variant(entry: Json) -> Bundle:
        buffers, copies = entry["buffers"], entry.get("copies")
        return Bundle(
            manifest["function"],
            entry["target"],
            _with_contents(buffers, file) if entry is manifest else tuple(map(_buffer, buffers)),
            listed(entry["dispatches"]),
            _patching(entry["patching"]) if "patching" in entry else None,
            Copies(copies["section_bytes"], listed(copies["dispatches"])) if copies else None,
            tuple(Count(**it) for it in entry.get("counts", ())),
            _ranges(entry["ranges"]) if "ranges" in entry else None,
            weights,
            listed(entry.get("packing", ())),
        )

    first, *others = map(variant, _variants(manifest))
    return dataclasses.replace(first, alternatives=tuple(others))


def _with_contents(entries: list[Json], file: Callable[[str, int], bytes]) -> tuple[Buffer, ...]:
    buffers = [_buffer(entry) for entry in entries]
    if offsets := weight_offsets(buffers):
        size = sum(slot_bytes(buffers[index]) for index in offsets)
        weights = file(WEIGHTS, size)
        for index, offset in offsets.items():
            buffer = buffers[index]
            if len(weights) != size or math.prod(filter(None, buffer.shape)) > 2**48:
                raise BundleError(f"{WEIGHTS} does not fit the constants")
            data = np.ndarray(buffer.shape, buffer.dtype.numpy, weights, offset)
            buffers[index] = dataclasses.replace(buffer, data=data)
    return tuple(buffers)


def _parse(text: bytes) -> Json:
    try:
        manifest = json.loads(text)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise BundleError(f"{MANIFEST} is not the manifest of a bundle")
        if _depth(manifest) > 32:
            raise BundleError(f"{MANIFEST} is nested too deeply")
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{MANIFEST} is cut off or is not JSON ({error})") from None
    if fault := first_fault(manifest, SCHEMA_PATH):
        raise BundleError(f"{MANIFEST}: {fault}")
    if manifest["checksum"] != checksum(manifest):
        raise BundleError(f"{MANIFEST} was altered: its checksum is wrong")
    return manifest


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def _buffer(entry: Json) -> Buffer:
    fields = {name: entry[name] for name in ("name", "kind", "unsigned", "layout", "pool")}
    return Buffer(dtype=DType(entry["dtype"]), shape=tuple(entry["shape"]), **fields)


def _patching(entry: Json) -> Patching:
    ports = [
        CutPort(port["buffer"], tuple(CutAxis(**it) for it in port["axes"]))
        for port in entry["ports"]
    ]
    return Patching(
        tuple(entry["size"]), tuple(entry["stride"]), tuple(entry["step"]), tuple(ports)
    )


def _ranges(entry: Json) -> Ranges:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return Ranges(
        tuple(Range(**it) for it in entry["dims"]),
        frozen(entry["rows"]),
        frozen(entry["shapes"]),
        tuple(DispatchRows(**{k: frozen(v) for k, v in it.items()}) for it in entry["launches"]),
        entry["once"],
    )


def _shader(entry: Json, file: Callable[[str, int], bytes]) -> Shader:
    converted: Json = {
        "spirv": file(f"{entry['name']}.spv", _MOST_SHADER_BYTES),
        "assembly": file(f"{entry['name']}.spvasm", 4 * _MOST_SHADER_BYTES).decode(
            errors="replace"
        ),
        "workgroup_size": tuple(entry["workgroup_size"]),
        "features": frozenset(entry["features"]),
        "matrix_shapes": tuple(MatrixShape.from_json(it) for it in entry["matrix_shapes"]),
    }
    return Shader(**entry | converted)


def _dispatch(entry: Json, shaders: list[Shader]) -> DispatchCommand:
    converted: Json = {
        "shader": shaders[entry["shader"]],
        "bindings": tuple(Binding(**binding) for binding in entry["bindings"]),
        "workgroup_count": tuple(entry["workgroup_count"]),
        "layers": tuple(entry["layers"]),
        "push_constants": tuple(entry.get("push_constants", ())),
    }
    return DispatchCommand(**entry | converted)
