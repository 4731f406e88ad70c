// The result is what the third argument holds afterwards.
func.func @main(%x: memref<1x6x7x2xf32>, %w: memref<3x3x2x3xf32>, %acc: memref<1x4x5x3xf32>) {
  linalg.conv_2d_nhwc_hwcf ins(%x, %w : memref<1x6x7x2xf32>, memref<3x3x2x3xf32>) outs(%acc : memref<1x4x5x3xf32>)
  return
}
