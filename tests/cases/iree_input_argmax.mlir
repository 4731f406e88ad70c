// A convolution and an argmax over its channels, after iree-compile --compile-to=input.
module {
  util.func public @net$async(%arg0: !hal.buffer_view, %arg1: !hal.fence, %arg2: !hal.fence) -> !hal.buffer_view attributes {inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub} {
    %c0_i32 = arith.constant 0 : i32
    %cst = arith.constant 0xFF800000 : f32
    %cst_0 = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant dense<"0xF3BDBA3DE881963ED825A6BD438D803CF9D1F0BD75BF48BE5368F3BDDD846BBDFE53673EB640C1396EEB06BEE5B5C13C5A87143D0FD2E6BDA41C433E9C23A1BEA1C711BD5C02E33D026D64BEAB9D763D5CA75C3E66DA9A3D1B3A90BEA78EF8BD2850523EDDA94B3D2E5FD7BAB298963D381EF63DA3D2F1BD183F46BDF11FC33CC0ABB9BDB334B6BCE2805D3EB22C25BE9768A43EE85EA03EA83692BEFE8AC0BCB1F1693DF7DA01BE9AF4FCBD661322BD5E4EFC3D0889AEBDBCE09B3EA1F4453DA90C8CBC1F57773E49C5D53D8B197C3DFA0E62BD1FCB9A3E078D0A3EB5DC0ABD719686BE029A7E3DC43243BE696D92BE43913EBDA426403D76E05A3E09D2403D888F093EA23751BE891C76BB0197A93C1C28133E25769E3CBF3A093E9A19ACBD275D743D949B8D3D894B55BE33ABEF3C69B35ABD707BA2BE6D91233E630777BD7D7911BE71CA80BD82B0BC3CC9AC803EDC8DE2BC993FA13D996C6A3E5B1EB63D485E363E11A6A2BDA997033E29501EBCBE5D373E30462BBE660B05BEBA87583E28DC05BDEB0C75BD0DD3533C3559EBBD6851633EC03055BED19DCDBC65DA6C3DE69A8EBC7AEC08BE813414BE8833913D61DE2FBE8D95DC3D870F82BE2A6FBDBD8047C63B5AB355BE948DDE3D477E4ABBC0D230BE9F9C81BED29885BE505B0B3CAE6E45BE80F068BEA9D91DBDC258C23EB2773D3D6F34023E3A37113D03A1053E703865BEB6F292BD5F6A323D0DB343BB3F1103BD2449E3BDB86330BD382104BEC0A9CEBEDFDC4BBE305BA23DE3DE843E43C29A3E2F19843C8778183E29F61A3E884AECBD10E490BE9AAFA83BDE5F96BEC1675ABD1592CF3DC85B72BE3860B03B38A1533EE2CA763D2B49B23D18C01A3E28E1933E34BECE3CB6D5513E89392FBCF66CBABDF4EA563DBCC8CEBDCCA0C3BD3071CFBD4FE0C3BEBD0A903CCFB157BE467592BC1A76773EB4D5B1BD7C01B9BD1CC6683EED78BA3D1FA9263EA58B72BD8258FF3D5436EABDEFBDE6BD9F84CB3D"> : tensor<5x4x3x3xf32>
    %cst_2 = arith.constant dense<[-0.059837319, 0.0767118558, 0.23916845, -0.168615252, -0.0752204358]> : tensor<5xf32>
    %0 = hal.tensor.import wait(%arg1) => %arg0 : !hal.buffer_view -> tensor<1x4x10x12xf32>
    %padded = tensor.pad %0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst_0 : f32
    } : tensor<1x4x10x12xf32> to tensor<1x4x12x14xf32>
    %1 = tensor.empty() : tensor<1x5x10x12xf32>
    %broadcasted = linalg.broadcast ins(%cst_2 : tensor<5xf32>) outs(%1 : tensor<1x5x10x12xf32>) dimensions = [0, 2, 3] 
    %2 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded, %cst_1 : tensor<1x4x12x14xf32>, tensor<5x4x3x3xf32>) outs(%broadcasted : tensor<1x5x10x12xf32>) -> tensor<1x5x10x12xf32>
    %3 = tensor.empty() : tensor<1x10x12xf32>
    %4 = tensor.empty() : tensor<1x10x12xi32>
    %5 = linalg.fill ins(%cst : f32) outs(%3 : tensor<1x10x12xf32>) -> tensor<1x10x12xf32>
    %6 = linalg.fill ins(%c0_i32 : i32) outs(%4 : tensor<1x10x12xi32>) -> tensor<1x10x12xi32>
    %7:2 = iree_linalg_ext.arg_compare dimension(1) ins(%2 : tensor<1x5x10x12xf32>) outs(%5, %6 : tensor<1x10x12xf32>, tensor<1x10x12xi32>) {
    ^bb0(%arg3: f32, %arg4: f32):
      %12 = arith.cmpf ogt, %arg3, %arg4 : f32
      iree_linalg_ext.yield %12 : i1
    } -> tensor<1x10x12xf32>, tensor<1x10x12xi32>
    %8 = tensor.empty() : tensor<1x10x12xi64>
    %9 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%7#1 : tensor<1x10x12xi32>) outs(%8 : tensor<1x10x12xi64>) {
    ^bb0(%in: i32, %out: i64):
      %12 = arith.extsi %in : i32 to i64
      linalg.yield %12 : i64
    } -> tensor<1x10x12xi64>
    %expanded = tensor.expand_shape %9 [[0], [1, 2], [3]] output_shape [1, 1, 10, 12] : tensor<1x10x12xi64> into tensor<1x1x10x12xi64>
    %10 = hal.tensor.barrier join(%expanded : tensor<1x1x10x12xi64>) => %arg2 : !hal.fence
    %11 = hal.tensor.export %10 : tensor<1x1x10x12xi64> -> !hal.buffer_view
    util.return %11 : !hal.buffer_view
  }
  util.func public @net(%arg0: !hal.buffer_view) -> !hal.buffer_view attributes {iree.abi.stub} {
    %0 = util.null : !hal.fence
    %c-1_i32 = arith.constant -1 : i32
    %c0 = arith.constant 0 : index
    %device_0 = hal.devices.get %c0 : !hal.device
    %fence = hal.fence.create device(%device_0 : !hal.device) flags("None") : !hal.fence
    %1 = util.call @net$async(%arg0, %0, %fence) : (!hal.buffer_view, !hal.fence, !hal.fence) -> !hal.buffer_view
    %status = hal.fence.await until([%fence]) timeout_millis(%c-1_i32) flags("None") : i32
    util.return %1 : !hal.buffer_view
  }
}