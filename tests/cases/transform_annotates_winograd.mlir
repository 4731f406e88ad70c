// The script asks for Winograd.
module attributes {transform.with_named_sequence} {
func.func @main(%x: tensor<1x6x7x2xf32>, %w: tensor<3x3x2x3xf32>, %acc: tensor<1x4x5x3xf32>) -> tensor<1x4x5x3xf32> {
  %y = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<1x6x7x2xf32>, tensor<3x3x2x3xf32>) outs(%acc : tensor<1x4x5x3xf32>) -> tensor<1x4x5x3xf32>
  return %y : tensor<1x4x5x3xf32>
}
transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
  %found = transform.structured.match ops{["linalg.conv_2d_nhwc_hwcf"]} in %root : (!transform.any_op) -> !transform.any_op
  transform.annotate %found "__winograd_conv" : !transform.any_op
  transform.yield
}
}
