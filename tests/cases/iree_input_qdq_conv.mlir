// A convolution of quantized operands, after iree-compile --compile-to=input.
module {
  util.func public @net$async(%arg0: !hal.buffer_view, %arg1: !hal.fence, %arg2: !hal.fence) -> !hal.buffer_view attributes {inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub} {
    %c120_i64 = arith.constant 120 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant dense<"0xC709601617154BE8F00D0B60C0F1C6430AADC14AF457AFD0099FEAFCCCC1545D004EFD5BA514A5034B41C71EBECEF15521F4C53611001EC151D7FB0EBFB9FB9F14F2CC33DD16C6DD192B1BFCCE625136D6410FD037BB0FC4ABF2F5029EC3AD37A648C7DBDF01E512E72C60BAB4D4C52D2C0D614F5FF50AEDD4D930CABA1D07D1D947A5D20B220E0D3619194E33BE5CBA"> : tensor<4x4x3x3xi8>
    %cst_1 = arith.constant 0.00999999977 : f32
    %cst_2 = arith.constant 5.000000e-02 : f32
    %0 = hal.tensor.import wait(%arg1) => %arg0 : !hal.buffer_view -> tensor<1x4x10x12xf32>
    %1 = tensor.empty() : tensor<4x4x3x3xf32>
    %2 = iree_linalg_ext.dequantize_affine <indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], quant_min = -128, quant_max = 127> ins(%cst_0, %cst_1 : tensor<4x4x3x3xi8>, f32) outs(%1 : tensor<4x4x3x3xf32>) -> tensor<4x4x3x3xf32>
    %3 = tensor.empty() : tensor<1x4x10x12xi8>
    %4 = iree_linalg_ext.quantize_affine <indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], quant_min = 0, quant_max = 255, storage_unsigned> ins(%0, %cst_2, %c120_i64 : tensor<1x4x10x12xf32>, f32, i64) outs(%3 : tensor<1x4x10x12xi8>) -> tensor<1x4x10x12xi8>
    %5 = tensor.empty() : tensor<1x4x10x12xf32>
    %6 = iree_linalg_ext.dequantize_affine <indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> ()>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], quant_min = 0, quant_max = 255, input_unsigned> ins(%4, %cst_2, %c120_i64 : tensor<1x4x10x12xi8>, f32, i64) outs(%5 : tensor<1x4x10x12xf32>) -> tensor<1x4x10x12xf32>
    %padded = tensor.pad %6 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst : f32
    } : tensor<1x4x10x12xf32> to tensor<1x4x12x14xf32>
    %7 = linalg.fill ins(%cst : f32) outs(%5 : tensor<1x4x10x12xf32>) -> tensor<1x4x10x12xf32>
    %8 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded, %2 : tensor<1x4x12x14xf32>, tensor<4x4x3x3xf32>) outs(%7 : tensor<1x4x10x12xf32>) -> tensor<1x4x10x12xf32>
    %9 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<1x4x10x12xf32>) outs(%5 : tensor<1x4x10x12xf32>) {
    ^bb0(%in: f32, %out: f32):
      %12 = arith.cmpf ugt, %in, %cst : f32
      %13 = arith.select %12, %in, %cst : f32
      linalg.yield %13 : f32
    } -> tensor<1x4x10x12xf32>
    %10 = hal.tensor.barrier join(%9 : tensor<1x4x10x12xf32>) => %arg2 : !hal.fence
    %11 = hal.tensor.export %10 : tensor<1x4x10x12xf32> -> !hal.buffer_view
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