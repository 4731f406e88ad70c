func.func @main(%a: tensor<2x6x6x8xf32>, %b: tensor<8x3x3x8xf32>) -> tensor<2x12x12x8xf32> {
  %zero = arith.constant 0.0 : f32
  %ze = tensor.empty() : tensor<2x14x14x8xf32>
  %zs = linalg.fill ins(%zero : f32) outs(%ze : tensor<2x14x14x8xf32>) -> tensor<2x14x14x8xf32>
  %pad = tensor.insert_slice %a into %zs[0, 1, 1, 0] [2, 6, 6, 8] [1, 2, 2, 1] : tensor<2x6x6x8xf32> into tensor<2x14x14x8xf32>
  %fe = tensor.empty() : tensor<8x3x3x8xf32>
  %two = arith.constant 2 : index
  %flip = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%fe : tensor<8x3x3x8xf32>) {
  ^bb0(%o: f32):
    %j0 = linalg.index 0 : index
    %j1 = linalg.index 1 : index
    %j2 = linalg.index 2 : index
    %j3 = linalg.index 3 : index
    %k1 = arith.subi %two, %j1 : index
    %k2 = arith.subi %two, %j2 : index
    %v = tensor.extract %b[%j0, %k1, %k2, %j3] : tensor<8x3x3x8xf32>
    linalg.yield %v : f32
  } -> tensor<8x3x3x8xf32>
  %e = tensor.empty() : tensor<2x12x12x8xf32>
  %init = linalg.fill ins(%zero : f32) outs(%e : tensor<2x12x12x8xf32>) -> tensor<2x12x12x8xf32>
  %r = linalg.generic {indexing_maps = [affine_map<(n, h, w, c, kh, kw, f) -> (n, h + kh, w + kw, f)>, affine_map<(n, h, w, c, kh, kw, f) -> (f, kh, kw, c)>, affine_map<(n, h, w, c, kh, kw, f) -> (n, h, w, c)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]}
      ins(%pad, %flip : tensor<2x14x14x8xf32>, tensor<8x3x3x8xf32>) outs(%init : tensor<2x12x12x8xf32>) {
  ^bb0(%p: f32, %q: f32, %acc: f32):
    %m = arith.mulf %p, %q : f32
    %s = arith.addf %acc, %m : f32
    linalg.yield %s : f32
  } -> tensor<2x12x12x8xf32>
  return %r : tensor<2x12x12x8xf32>
}
