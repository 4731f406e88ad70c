// A strided convolution with bias and ReLU, for a GPU: an implicit GEMM with both operands staged.
// target: nvidia-ampere
func.func @main(%image: tensor<1x112x112x32xf32>, %filter: tensor<3x3x32x64xf32>, %bias: tensor<64xf32>) -> tensor<1x56x56x64xf32> {
  %outside = arith.constant 0.0 : f32
  %padded = tensor.pad %image low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %w: index, %c: index):
    tensor.yield %outside : f32
  } : tensor<1x112x112x32xf32> to tensor<1x114x114x32xf32>
  %start = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x56x56x64xf32>
  %filled = linalg.fill ins(%start : f32) outs(%empty : tensor<1x56x56x64xf32>) -> tensor<1x56x56x64xf32>
  %layer = linalg.conv_2d_nhwc_hwcf {strides = dense<2> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}
      ins(%padded, %filter : tensor<1x114x114x32xf32>, tensor<3x3x32x64xf32>)
      outs(%filled : tensor<1x56x56x64xf32>) -> tensor<1x56x56x64xf32>
  %relu = linalg.generic {
      indexing_maps = [affine_map<(n, h, w, c) -> (n, h, w, c)>,
                       affine_map<(n, h, w, c) -> (c)>,
                       affine_map<(n, h, w, c) -> (n, h, w, c)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%layer, %bias : tensor<1x56x56x64xf32>, tensor<64xf32>) outs(%empty : tensor<1x56x56x64xf32>) {
  ^bb0(%sum: f32, %shift: f32, %unused: f32):
    %shifted = arith.addf %sum, %shift : f32
    %positive = arith.maximumf %shifted, %start : f32
    linalg.yield %positive : f32
  } -> tensor<1x56x56x64xf32>
  return %relu : tensor<1x56x56x64xf32>
}
