// A pad of a costly producer, which tile_and_fuse on the pad takes into its dispatch.
func.func @main(%x: tensor<5x7xf32>) -> tensor<9x10xf32> {
  %fill = arith.constant 3.5 : f32
  %t = math.exp %x : tensor<5x7xf32>
  %p = tensor.pad %t low[3, 1] high[1, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : f32
  } : tensor<5x7xf32> to tensor<9x10xf32>
  return %p : tensor<9x10xf32>
}
