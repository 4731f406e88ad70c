// Max pooling over padding of minus infinity, within Vulkan's least limits.
// target: vulkan-baseline
func.func @main(%image: tensor<1x16x16x16xf32>) -> tensor<1x8x8x16xf32> {
  %outside = arith.constant 0xFF800000 : f32
  %padded = tensor.pad %image low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %w: index, %c: index):
    tensor.yield %outside : f32
  } : tensor<1x16x16x16xf32> to tensor<1x18x18x16xf32>
  %filter = tensor.empty() : tensor<3x3xf32>
  %start = arith.constant 0xFF800000 : f32
  %empty = tensor.empty() : tensor<1x8x8x16xf32>
  %filled = linalg.fill ins(%start : f32) outs(%empty : tensor<1x8x8x16xf32>) -> tensor<1x8x8x16xf32>
  %layer = linalg.pooling_nhwc_max {strides = dense<2> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}
      ins(%padded, %filter : tensor<1x18x18x16xf32>, tensor<3x3xf32>)
      outs(%filled : tensor<1x8x8x16xf32>) -> tensor<1x8x8x16xf32>
  return %layer : tensor<1x8x8x16xf32>
}
