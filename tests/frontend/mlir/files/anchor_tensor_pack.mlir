// linalg.pack under its former name, by which an anchor must find it too.
func.func @main(%x: tensor<6x8xf32>) -> tensor<3x2x2x4xf32> {
  %e = tensor.empty() : tensor<3x2x2x4xf32>
  %p = tensor.pack %x inner_dims_pos = [0, 1] inner_tiles = [2, 4] into %e : tensor<6x8xf32> -> tensor<3x2x2x4xf32>
  return %p : tensor<3x2x2x4xf32>
}
