// The types alone show that this convolution has one spatial axis, whatever the open extents are.
func.func @main(%x: tensor<?x1x?x?xf32>, %w: tensor<1x?x?x?xf32>, %acc: tensor<?x1x?x?xf32>) -> tensor<?x1x?x?xf32> {
  %y = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<?x1x?x?xf32>, tensor<1x?x?x?xf32>) outs(%acc : tensor<?x1x?x?xf32>) -> tensor<?x1x?x?xf32>
  return %y : tensor<?x1x?x?xf32>
}
