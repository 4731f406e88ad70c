"""Bad input gets one message with the place, the cause and what was expected."""

import random
import re
from pathlib import Path

import pytest

from iree_spv.errors import Error, SourceError
from iree_spv.frontend.mlir import print_mlir, read_mlir
from tests.support import cases, iree_oracle
from tests.support.mlir import graph_of

OPS = (Path(__file__).parent / "ops.mlir").read_text()
CONVOLUTION = cases.load("conv_stride2_pad_only_after")[0].read_text()


def with_line(line):
    return f"""!t = tensor<4xf32> func.func @f(%x: !t, %n: tensor<index>, %u: tensor<4xui8>)
      -> !t {{ %zero = arith.constant 0 : index
      {line}
      return %x : !t
    }}"""


def generic(index, inner="linalg.yield %a : f32"):
    maps = f"[affine_map<(i) -> ({index})>, affine_map<(i) -> (i)>]"
    return (
        f'%r = linalg.generic {{indexing_maps = {maps}, iterator_types = ["parallel"]}} '
        f"ins(%x : !t) outs(%x : !t) {{ ^bb0(%a: f32, %b: f32): {inner} }} -> !t"
    )


def test_a_message_shows_the_line(tmp_path):
    path = tmp_path / "bad.mlir"
    path.write_text(with_line("%r = arith.addf %x, %y : !t"))
    with pytest.raises(SourceError) as caught:
        read_mlir(path)
    assert str(caught.value).splitlines() == [
        f"{path}:3:27: %y is not defined; expected a value defined above",
        "  %r = arith.addf %x, %y : !t",
        "                      ^",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%r = linalg.matmull", "'linalg.matmull' is not supported; did you mean linalg.matmul"),
        ('%r = "tosa.abs"(%x) : (!t) -> !t', "lower the tosa dialect"),
        ("%zero = arith.constant 1 : index", "%zero is defined twice"),
        ("%r = math.exp %x : tensor<5xf32>", "has type tensor<4xf32>, but is used as tensor<5x"),
        ("%r = arith.addi %x, %x : !t", r"arith.addi does not make f32 of \(f32, f32\)"),
        ("%r = arith.extf %x : !t to tensor<4xf16>", "does not make f16"),
        ("%r = arith.truncf %x toward_zero : !t to tensor<4xf16>", "rounding mode"),
        ("%r = arith.cmpf lt, %x, %x : !t", "expected one of the predicates"),
        ("%r = tensor.empty() : tensor<4xi4>", "type tensor<4xi4> is not supported"),
        ("%r = tensor.empty() : tensor<*xf32>", "expected a scalar, or a ranked tensor"),
        ("%r = tensor.empty() : tensor<65536x65536xf32>", "limit of 2147483647 elements"),
        (f"%r = tensor.empty() : tensor<{'1x' * 17}f32>", "rank 17; the limit is 16"),
        ("%r = tensor.empty() : tensor<?xf32>", "expected more than 0 operands"),
        ("%r = tensor.cast %x : !t to tensor<5xf32>", "is declared as tensor<5xf32>"),
        ("%r = tensor.extract_slice %x[2] [2] [2] : !t to tensor<2xf32>", "runs from 2 to 4"),
        ("%r = tensor.extract_slice %x[0] [2] [0] : !t to tensor<2xf32>", "stride .* is 0"),
        ("%r = tensor.expand_shape %x [[0, 1]] : !t into tensor<?x3xf32>", "cannot split"),
        ("%r = arith.constant dense<[1.0, 2.0]> : !t", r"nested to shape \[4\], found 2 elements"),
        ("%r = arith.constant dense<[[1, 2, 3], [4]]> : tensor<2x2xi8>", "nested to shape"),
        ("%r = arith.constant dense<[1, 256]> : tensor<2xi8>", "fits i8, found '256'"),
        ("%r = arith.constant dense<[1, 2.5]> : tensor<2xi8>", "fits i8, found '2.5'"),
        ("%r = arith.constant dense<[1, ]> : tensor<2xi8>", "fits i8, found ''"),
        ("%r = arith.constant dense<[1 2, 3]> : tensor<2xf32>", "fits f32, found '1 2'"),
        (f"%r = arith.constant dense<[1, {2**64 + 1}]> : tensor<2xi32>", "fits i32"),
        ('%r = arith.constant dense<"0x00"> : !t', "expected 16 bytes"),
        ('%r = arith.constant dense<"0x05"> : tensor<3xi1>', "versions of MLIR differ"),
        ("%r = arith.constant dense_resource<__elided__> : !t", "without eliding"),
        ("%r = arith.constant #nothing", "alias #nothing is not defined"),
        ("%r = call @g() : () -> !t", "a function that the file defines"),
        ("%r = linalg.copy ins(%u : tensor<4xui8>) outs(%x : !t) -> !t", "expected signless"),
        ("%r = linalg.index 0 : index", "inside a structured op"),
        (generic("i + 1"), "runs from 1 to 4; expected an extent of at least 5"),
        (generic("(i + 1) mod 5"), "runs from 1 to 4"),
        (generic("i * i"), "multiplies dimensions"),
        (generic("i mod 0"), "expected a positive constant"),
        (generic("j"), "a name that the map declares"),
        (generic("i", "linalg.yield %zero : index"), r"yield \(f32\), found \(index\)"),
        (
            generic(
                "i", '%c = arith.cmpf oeq, %a, %b : f32 cf.assert %c, "m" linalg.yield %a : f32'
            ),
            "'m' depends on the data",
        ),
        (generic("(" * 5000), "nesting is deeper than the limit of 64"),
        (generic("i" + " floordiv 2 + i" * 100), "64 divisions"),
        ("%r = math.exp %x {a = " + "[" * 5000 + "} : !t", "nesting is deeper"),
        ("%r = arith.constant " + "9" * 5000, "longer than 4000"),
        (
            "%m = arith.addi %n, %n : tensor<index> %e = linalg.copy ins(%m : tensor<index>) "
            "outs(%m : tensor<index>) -> tensor<index> %k = tensor.extract %e[] : tensor<index> "
            "%r = tensor.empty(%k) : tensor<?xf32>",
            "a size or offset depends on the data",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_faulty_op(line, message):
    with pytest.raises(SourceError, match=rf"^<text>:3:\d+: .*{message}"):
        graph_of(with_line(line))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a function, found none"),
        (CONVOLUTION[:500], "expected '}' for this, found the end of the file"),
        (CONVOLUTION * 2, "'main' is defined twice"),
        (f"{CONVOLUTION}// -----\n{CONVOLUTION}", "'main' is also defined at <text>:"),
        (CONVOLUTION.replace("[2, 2]", "[2, 0]"), "expected 2 strides of at least 1"),
        (CONVOLUTION.replace("[2, 2]", "[2, 3]"), "expected an extent of at least 15"),
        (CONVOLUTION.replace("5x3x3x3", "5x4x3x3"), "loop ic has extent 3 by axis 1"),
        ("func.func @f(%x: f32) -> i32 { return %x : f32 }", r"return of \(i32\), found \(f32\)"),
        ("func.func @f(%x: vector<4xf32>) { return }", "type vector<4xf32> is not supported"),
        ("func.func @f() { return }", "returns nothing"),
        ("func.func @f() { call @f() : () -> () return }", "recursion"),
        ("module {" * 5000, "nesting is deeper"),
        ("\x1b[2J", r"found '\\x1b'\n   \[2J"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_file(text, message):
    with pytest.raises(SourceError, match=rf"^<text>:\d+:\d+: .*{message}"):
        graph_of(text)


def test_files_that_are_not_text(tmp_path):
    path = tmp_path / "a.mlir"
    with pytest.raises(SourceError, match=r"cannot read .*a\.mlir"):
        read_mlir(path)
    for data, message in ((b"ML\xefR\x0d", "bytecode"), (CONVOLUTION.encode("utf-16"), "UTF-8")):
        path.write_bytes(data)
        with pytest.raises(SourceError, match=message):
            read_mlir(path)


@pytest.mark.parametrize(("depth", "calls", "message"), [(50, 2, "200000 op"), (2000, 1, "of 64")])
def test_inlining_has_limits(depth, calls, message):
    lines = [f"func.func private @f{depth}(%x0: f32) -> f32 {{ return %x0 : f32 }}"]
    for k in range(depth):
        body = " ".join(f"%x{n + 1} = call @f{k + 1}(%x{n}) : (f32) -> f32" for n in range(calls))
        lines.append(f"func.func @f{k}(%x0: f32) -> f32 {{ {body} return %x{calls} : f32 }}")
    with pytest.raises(SourceError, match=message):
        read_mlir("\n".join(lines), "f0")


def test_the_depth_of_calls_counts_functions_that_were_read_before():
    lines = [f"func.func @f{k + 1}() {{ call @f{k}() : () -> () return }}" for k in range(500)]
    calls = " ".join(f"call @f{k}() : () -> ()" for k in range(500))
    with pytest.raises(SourceError, match="limit of 64"):
        read_mlir(" ".join(["func.func @f0() { return }", *lines, with_line(calls)]), "f")


def test_aliases_that_double_are_never_expanded():
    aliases = "#a0 = [1]\n" + "".join(f"#a{k + 1} = [#a{k}, #a{k}]\n" for k in range(3000))
    assert graph_of(aliases + CONVOLUTION.replace("{strides", "{a = #a3000, strides")).ops
    with pytest.raises(SourceError, match="expected strides to hold integers"):
        graph_of(aliases + CONVOLUTION.replace("{strides =", "{strides = #a3000, b ="))
    with pytest.raises(SourceError, match="predicate"):
        graph_of(aliases + with_line('"arith.cmpf"(%x, %x) {predicate = #a3000} : (!t, !t) -> i1'))


TOKEN = re.compile(r'[%#!@^]?[\w.$]+|"[^"\n]*"|->|\s+|.')
EXTREMES = ["0", "-1", "1", "?", "2147483647", "9223372036854775807", "-9223372036854775808", "[]"]


def mutate(text, start, end, rng):
    """Change a few tokens, mostly into others of their kind, so that much of it still parses."""
    tokens = TOKEN.findall(text[start:end])
    solid = [k for k, token in enumerate(tokens) if not token.isspace()]
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.choice(solid)
        old = tokens[at]
        alike = [t for t in tokens if t[:1] == old[:1] or (t[:1].isdigit() and old[:1].isdigit())]
        match rng.randrange(8):
            case 0:
                tokens[at] = ""
            case 1:
                tokens[at] = rng.choice([*EXTREMES, old * 2, chr(rng.randrange(300))])
            case 2:
                tokens[at] = tokens[rng.choice(solid)]
            case 3:
                tokens[at] = rng.choice(re.findall(r"\b(?:arith|math|linalg|tensor)\.\w+", OPS))
            case 4:  # Everywhere, so that types go on agreeing with each other.
                new = re.sub(
                    r"\d+|[if]32", lambda _: rng.choice([*EXTREMES[:5], "i1"]), old, count=1
                )
                tokens = [new if token == old else token for token in tokens]
            case _:
                tokens[at] = rng.choice(alike)
    return text[:start] + "".join(tokens) + text[end:]


def fuzz(seed, count):
    """How many mutated functions were read. Each must print, or be refused with an Error."""
    rng, samples, accepted = random.Random(seed), [], 0
    for text in (OPS, iree_oracle.transform(OPS, generic=True), CONVOLUTION):
        heads = list(re.finditer(r'func\.func @(\w+)|"func\.func".*sym_name = "(\w+)"\}', text))
        ends = [head.start() for head in heads[1:]] + [len(text)]
        samples += [
            (text, h.start(), end, h[1] or h[2]) for h, end in zip(heads, ends, strict=True)
        ]
    for _ in range(count):
        text, start, end, name = rng.choice(samples)
        mutated = mutate(text, start, end, rng)
        try:
            model = read_mlir(mutated, name)
            shapes = [[2 if n is None else n for n in p.shape] for p in model.parameters]
            print_mlir(model.specialize(shapes, {}))
            accepted += 1
        except Error:
            pass
        except Exception as fault:
            fault.add_note(mutated[start : end + 40])
            raise
    return accepted


def test_mutated_input_gives_a_result_or_an_error():
    assert 20 < fuzz(0, 600) < 400


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 11))
def test_much_mutated_input(seed):
    assert fuzz(seed, 10_000) > 300
