"""What the commands share: options, how faults end them, progress, and safe writing of files.

Exit status: 0 fine, 1 mismatch or refusal, 2 usage, 130 interrupted.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import click
from click.core import ParameterSource

from iree_spv.errors import Error

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Command(click.Command):
    """Ends every fault with one message on stderr."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Run as the whole process, as the installed scripts do."""
        try:
            return self.main(*arguments, **keywords)
        finally:
            gc.freeze()  # Or Python would walk every module's objects as it ends.

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Of an option that takes one value, click would silently keep the last."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            is_single = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if is_single and given.count(option) > 1:
                raise click.UsageError(f"{option.opts[-1]} is given twice: give it once", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000)  # The compiler makes many small objects, and few cycles.
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: say(f"warning: {message}")
                super().invoke(ctx)
                sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Error as error:
            _stop(f"error: {error}")
        except KeyboardInterrupt:
            _stop("interrupted", 130)
        except BrokenPipeError:
            _stop("")
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            _stop(f"error: {place}{error.strerror or error}")
        except MemoryError:
            _stop("error: out of host memory: use smaller shapes, or a part of the model")
        except Exception as error:
            if sys.flags.dev_mode:
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            _stop(
                f"internal error at {Path(frame.filename).name}:{frame.lineno}: {error!r}\n"
                "This is a fault in iree_spv; PYTHONDEVMODE=1 shows more."
            )
        finally:
            gc.set_threshold(*thresholds)


def _stop(message: str, status: int = 1) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:  # Or Python would try again as it ends, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if message:
        say(message)
    sys.exit(status)


def say(message: str) -> None:
    """Write to stderr, without the control characters that users' text may bring."""
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\n-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a function a command whose long flags take `-` and `_` alike."""
    settings = {
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda token: token.replace("_", "-"),
    }
    version = click.version_option(package_name="iree_spv", prog_name=name)
    return lambda function: click.command(name, _Command, context_settings=settings)(
        version(function)
    )


_EXTENT = r"([0-9]{1,18})(?:\.\.([0-9]{1,18})(?::([0-9]{1,18}))?(?:@([0-9]{1,18}))?)?"


def _parse_shapes(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> dict[str | int, tuple[Any, ...]] | None:
    shapes: dict[str | int, tuple[Any, ...]] = {}
    for position, text in enumerate(texts):
        name, _, shape = text.rpartition("=")
        found = re.fullmatch(rf"((?:{_EXTENT}(?:[x,]|$))*)(?:[a-z]{{1,2}}[0-9]+|index)?", shape)
        if not found:
            raise click.BadParameter(
                f"{text!r} is not like 1x3x224x224 or NAME=1x3x224x224, where an extent may be a "
                "range MIN..MAX[:STEP][@TYPICAL]"
            )
        if name in shapes:
            raise click.BadParameter(f"{name!r} is given twice: give it once")
        try:
            shapes[name or position] = tuple(_extent(*it) for it in re.findall(_EXTENT, found[1]))
        except Error as error:
            raise click.BadParameter(f"in {text!r}, {error}") from None
    return shapes or None


def refuse_others(*flags: str) -> None:
    """The first of these flags does its job and stops, so any not listed would be ignored."""
    context = click.get_current_context()
    for it in context.command.params:
        is_given = context.get_parameter_source(it.name or "") is ParameterSource.COMMANDLINE
        if is_given and set(flags).isdisjoint(it.opts):
            raise click.UsageError(f"{flags[0]} does not take {it.get_error_hint(context)}")


def _extent(least: str, most: str, step: str, typical: str) -> Any:
    if not most:
        return int(least)
    from iree_spv.sizes import Dim  # It imports NumPy, which --help need not.

    return Dim(
        int(least), int(most), step=int(step or 1), typical=int(typical) if typical else None
    )


def _parse_constants(_: object, __: object, texts: Sequence[str]) -> dict[str, Any] | None:
    """A value is read once its input's type is known."""
    constants: dict[str, Any] = {}
    for text in texts:
        from iree_spv.cli.values import parse

        name, _, value = text.partition("=")
        if not value:
            raise click.BadParameter(f"{text!r} is not like sr=16000 or size=2xi64=8,8")
        if name in constants:
            raise click.BadParameter(f"{name!r} is given twice: give it once")
        constants[name] = functools.partial(parse, value)
    return constants or None


def _parse_images(_: object, __: object, texts: Sequence[str]) -> dict[str, Any] | None:
    images: dict[str, Any] = {}
    for text in texts:
        from iree_spv.cli.values import parse_image

        name, _, value = text.rpartition("=")
        if name in images:
            raise click.BadParameter(f"{name!r} is given twice: give it once")
        try:
            images[name] = parse_image(value if name else "")
        except Error as error:
            raise click.BadParameter(f"in {text!r}, {error}") from None
    return images or None


def _parse_patch(_: object, __: object, text: str | None) -> tuple[int, ...] | None:
    if text is not None and not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8}){0,2}", text):
        raise click.BadParameter(f"{text!r} is not like 256x256, or 4096 for one axis")
    return None if text is None else tuple(map(int, re.findall("[0-9]+", text)))


def _parse_device(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """IREE's `vulkan` and `vulkan://1` mean the best device and device 1."""
    return None if text in (None, "vulkan", "vulkan://") else str(text).removeprefix("vulkan://")


def _together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


# As `api.read` has them.
SOURCE_CHOICES = ("function", "shapes", "first", "last", "parameters", "constants", "images")
source_options = _together(
    click.option("--function", metavar="NAME", help="The function, if there are several."),
    click.option(
        "--shape",
        "--shapes",
        "shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="[NAME=]1x3x8x8",
        help="The shape of a dynamic input; once per input in order, or by name. An extent may be "
        "a range, MIN..MAX[:STEP][@TYPICAL].",
    ),
    click.option(
        "--constant",
        "constants",
        multiple=True,
        callback=_parse_constants,
        metavar="NAME=VALUE",
        help="Fix an input while compiling, at a value as --input takes it.",
    ),
    click.option(
        "--image",
        "images",
        multiple=True,
        callback=_parse_images,
        metavar="NAME=rgb[:SCALE[:BIAS]]",
        help="An input or result that is an image, or `input` or `output` for the only one. Its "
        "tensor is pixel * SCALE + BIAS, by default 1/255 and 0, in rgb, bgr, rgba or grey.",
    ),
    click.option("--first", multiple=True, metavar="TENSOR", help="Begin an ONNX model here."),
    click.option("--last", multiple=True, metavar="TENSOR", help="End an ONNX model here."),
    click.option(
        "--parameters",
        multiple=True,
        metavar="[SCOPE=]FILE",
        help="An .irpa or .safetensors file with weights that the MLIR names.",
    ),
)
device_option = click.option(
    "--device",
    callback=_parse_device,
    metavar="DEVICE",
    help="A device's number, a part of its name, or an ICD file.",
)
remote_option = click.option(
    "--remote",
    metavar="COMMAND",
    help="Use the device of the spv-agent that this starts, as 'ssh board ./spv-agent' does.",
)
target_option = click.option(
    "--target",
    multiple=True,
    callback=lambda _, __, names: names or None,
    metavar="NAME",
    help="A target profile or its file, instead of the device's own. Repeat it, or say 'all', "
    "for a variant for each.",
)
patch_option = click.option(
    "--patch",
    callback=_parse_patch,
    metavar="HxW",
    help="Compile for one patch, and run larger images patch by patch.",
)
cache_option = click.option(
    "--no-cache", "cache", flag_value=False, default=True, help="Leave the cache on disk alone."
)
winograd_option = click.option(
    "--winograd",
    default="annotated",
    metavar="MODE",
    help="annotated (the default), off, all, auto, f2, f4, f6, or a filter like 'f4,height>=14'.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["f32", "f16", "f16-fast"]),
    default="f32",
    help="f16 gives an f32 program f16 operands; f16-fast also adds short runs of products in f16.",
)
# The parameters of `api.make_options` that `compiler_options` gives.
COMPILER_CHOICES = ("configs", "tuned", "winograd", "precision", "keep_f32")
compiler_options = _together(
    click.option("--configs", multiple=True, metavar="FILE", help="Tuned launch configurations."),
    click.option("--no-tuned", "tuned", flag_value=False, default=True, help="Use rules alone."),
    winograd_option,
    precision_option,
    click.option("--keep-f32", multiple=True, metavar="NAME", help="A layer that stays in f32."),
)


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function of (done, total) that draws a bar if stderr is a terminal and the work is long."""
    with contextlib.ExitStack() as stack:
        bars: list[Any] = []

        def update(done: int, total: int) -> None:
            if not bars and done < total > 2:
                from rich.console import Console
                from rich.progress import Progress

                bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                bars.append(stack.enter_context(bar))
                bar.add_task(description)
            for bar in bars:
                bar.update(bar.task_ids[0], completed=done, total=total)
            if done >= total:
                bars.clear()
                stack.close()

        yield update if sys.stderr.isatty() else None


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns whose heading starts with `>` align right. No cell is read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in header:
        numeric = heading.startswith(">")
        table.add_column(
            Text(heading.lstrip(">")),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place, then move all in: a fault leaves the old ones whole."""
    moves: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            try:
                if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
                    path.write_bytes(data)
                    continue
                place = Path(os.path.realpath(path))
                draft = place.with_name(f".draft-{os.urandom(8).hex()}")
                moves[draft] = place
                draft.write_bytes(data)
            except OSError as error:
                remedy = "make room, or choose a place that you may write to"
                raise Error(f"cannot write {path}: {error.strerror}: {remedy}") from None
        for draft, place in moves.items():
            draft.replace(place)
    finally:
        for draft in moves:
            with contextlib.suppress(OSError):
                draft.unlink()
