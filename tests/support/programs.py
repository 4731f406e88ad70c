"""Small MLIR programs for the tests of the API and the commands."""


def elementwise(shape="2x2", dtype="f32", op="arith.addf", name="main"):
    """A function of two tensors, `a` and `b`, that applies a scalar op."""
    tensor = f"tensor<{shape}{'x' * bool(shape)}{dtype}>"
    loops = ", ".join(f"d{k}" for k in range(len(shape.split("x")) if shape else 0))
    maps = ", ".join([f"affine_map<({loops}) -> ({loops})>"] * 3)
    kinds = ", ".join(['"parallel"'] * loops.count("d"))
    return f"""
func.func @{name}(%a: {tensor}, %b: {tensor}) -> {tensor} {{
  %c = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
      ins(%a, %b : {tensor}, {tensor}) outs(%a : {tensor}) {{
  ^bb0(%x: {dtype}, %y: {dtype}, %unused: {dtype}):
    %z = {op} %x, %y : {dtype}
    linalg.yield %z : {dtype}
  }} -> {tensor}
  return %c : {tensor}
}}
"""


SWAP = """
func.func @swap(%a: tensor<3xf32>, %b: tensor<2xi32>) -> (tensor<2xi32>, tensor<3xf32>) {
  return %b, %a : tensor<2xi32>, tensor<3xf32>
}
"""

MATMULS = """
!m = tensor<4x4xf32>
func.func @main(%x: !m, %w: !m) -> !m {
  %zero = arith.constant dense<0.0> : !m
  %a = linalg.matmul ins(%x, %w : !m, !m) outs(%zero : !m) -> !m
  %b = linalg.matmul ins(%a, %w : !m, !m) outs(%zero : !m) -> !m
  %c = linalg.matmul ins(%b, %w : !m, !m) outs(%zero : !m) -> !m
  %d = linalg.matmul ins(%c, %w : !m, !m) outs(%zero : !m) -> !m
  return %d : !m
}
"""
