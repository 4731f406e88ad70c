func.func @main(%a: tensor<2x6x6x8xf32>, %b: tensor<8x3x3x8xf32>) -> tensor<2x12x12x8xf32> {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<2x14x14x8xf32>
  %init = linalg.fill ins(%zero : f32) outs(%e : tensor<2x14x14x8xf32>) -> tensor<2x14x14x8xf32>
  %full = linalg.generic {indexing_maps = [affine_map<(n, oh, ow, c, kh, kw, f) -> (n, oh, ow, f)>, affine_map<(n, oh, ow, c, kh, kw, f) -> (f, kh, kw, c)>, affine_map<(n, oh, ow, c, kh, kw, f) -> (n, oh * 2 + kh, ow * 2 + kw, c)>], iterator_types = ["parallel", "reduction", "reduction", "parallel", "reduction", "reduction", "reduction"]}
      ins(%a, %b : tensor<2x6x6x8xf32>, tensor<8x3x3x8xf32>) outs(%init : tensor<2x14x14x8xf32>) {
  ^bb0(%p: f32, %q: f32, %acc: f32):
    %m = arith.mulf %p, %q : f32
    %s = arith.addf %acc, %m : f32
    linalg.yield %s : f32
  } -> tensor<2x14x14x8xf32>
  %r = tensor.extract_slice %full[0, 1, 1, 0] [2, 12, 12, 8] [1, 1, 1, 1] : tensor<2x14x14x8xf32> to tensor<2x12x12x8xf32>
  return %r : tensor<2x12x12x8xf32>
}
