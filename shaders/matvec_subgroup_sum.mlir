// Long sums with few results: each is spread over a workgroup and combined by shuffles.
// target: nvidia-ampere
func.func @main(%matrix: tensor<10x512xf32>, %vector: tensor<512xf32>, %bias: tensor<10xf32>) -> tensor<10xf32> {
  %scores = linalg.matvec ins(%matrix, %vector : tensor<10x512xf32>, tensor<512xf32>)
      outs(%bias : tensor<10xf32>) -> tensor<10xf32>
  return %scores : tensor<10xf32>
}
