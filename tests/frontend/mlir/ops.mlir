// One function for each family of ops, in today's syntax. IREE's CPU backend gives the answers.
#same = affine_map<(i, j) -> (i, j)>
#swapped = affine_map<(i, j) -> (j, i)>
#row = affine_map<(i, j) -> (i)>
#pointwise = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
!matrix = tensor<4x6xf32>

util.global private @scale = dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>

func.func @argmax(%x: !matrix) -> (tensor<4xf32>, tensor<4xi32>) {
  %lowest = arith.constant dense<0xFF800000> : tensor<4xf32>
  %none = arith.constant dense<-1> : tensor<4xi32>
  %r:2 = linalg.generic {indexing_maps = [#same, #row, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : !matrix) outs(%lowest, %none : tensor<4xf32>, tensor<4xi32>) {
  ^bb0(%v: f32, %best: f32, %at: i32):
    %j = linalg.index 1 : index
    %here = arith.index_cast %j : index to i32
    %better = arith.cmpf ogt, %v, %best fastmath<none> : f32
    %value = arith.maximumf %v, %best : f32
    %place = arith.select %better, %here, %at : i32
    linalg.yield %value, %place : f32, i32
  } -> (tensor<4xf32>, tensor<4xi32>)
  return %r#0, %r#1 : tensor<4xf32>, tensor<4xi32>
}

func.func @gather(%x: !matrix, %rows: tensor<4x6xi32>, %offset: tensor<f32>) -> !matrix {
  %four = arith.constant 4 : i32
  %outside = tensor.extract %offset[] : tensor<f32>
  %twice = arith.addf %outside, %outside : f32
  %e = tensor.empty() : !matrix
  %r = linalg.generic #pointwise ins(%rows : tensor<4x6xi32>) outs(%e : !matrix) {
  ^bb0(%v: i32, %unused: f32):
    %wrapped = arith.remui %v, %four : i32
    %i = arith.index_castui %wrapped : i32 to index
    %j = linalg.index 1 : index
    %turned = affine.apply affine_map<(d) -> ((d * 5 + 2) mod 6)>(%j)
    %found = tensor.extract %x[%i, %turned] : !matrix
    %sum = arith.addf %found, %twice : f32
    linalg.yield %sum : f32
  } -> !matrix
  return %r : !matrix
}

func.func @branch(%x: !matrix) -> !matrix {
  %zero = arith.constant 0.0 : f32
  %r = linalg.generic #pointwise ins(%x : !matrix) outs(%x : !matrix) {
  ^bb0(%v: f32, %old: f32):
    %negative = arith.cmpf olt, %v, %zero : f32
    %chosen = scf.if %negative -> (f32) {
      %square = arith.mulf %v, %old : f32
      scf.yield %square : f32
    } else {
      scf.yield %v : f32
    }
    linalg.yield %chosen : f32
  } -> !matrix
  return %r : !matrix
}

func.func @map_and_reduce(%x: !matrix, %y: !matrix, %start: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %e = tensor.empty() : !matrix
  %difference = linalg.map { arith.subf } ins(%x, %y : !matrix, !matrix) outs(%e : !matrix)
  %size = linalg.map ins(%difference : !matrix) outs(%e : !matrix) (%v: f32, %unused: f32) {
    %a = math.absf %v : f32
    %b = arith.addf %a, %v : f32
    linalg.yield %b : f32
  }
  %left = linalg.reduce { arith.subf } ins(%size : !matrix) outs(%start : tensor<4xf32>) dimensions = [1]
  %least = linalg.reduce ins(%difference : !matrix) outs(%start : tensor<4xf32>) dimensions = [1] (%v: f32, %so_far: f32) {
    %m = arith.minimumf %v, %so_far : f32
    linalg.yield %m : f32
  }
  return %left, %least : tensor<4xf32>, tensor<4xf32>
}

func.func @elementwise(%x: !matrix, %y: tensor<6x4xf32>, %bytes: tensor<4x6xi8>) -> (!matrix, !matrix) {
  %e = tensor.empty() : !matrix
  %scale = util.global.load @scale : tensor<4xf32>
  %wide = linalg.copy {cast = #linalg.type_fn<cast_unsigned>} ins(%bytes : tensor<4x6xi8>) outs(%e : !matrix) -> !matrix
  %a = linalg.elementwise <sub> indexing_maps = [#same, #swapped, #same] ins(%x, %y : !matrix, tensor<6x4xf32>) outs(%e : !matrix) -> !matrix
  %b = linalg.elementwise <square> ins(%a : !matrix) outs(%e : !matrix) -> !matrix
  %c = linalg.broadcast ins(%scale : tensor<4xf32>) outs(%e : !matrix) dimensions = [1]
  %d = arith.mulf %b, %c : !matrix
  %less = arith.cmpf olt, %d, %wide : !matrix
  %f = arith.select %less, %d, %x : tensor<4x6xi1>, !matrix
  %g = linalg.softmax dimension(0) ins(%a : !matrix) outs(%e : !matrix) -> !matrix
  return %f, %g : !matrix, !matrix
}

func.func @products(%a: tensor<5x4xi8>, %b: tensor<6x5xi8>, %c: tensor<4x6xi32>) -> tensor<4x6xi32> {
  %first = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<5x4xi8>, tensor<6x5xi8>) outs(%c : tensor<4x6xi32>) -> tensor<4x6xi32>
  %second = linalg.contract indexing_maps = [affine_map<(k, p, q) -> (k, q)>, affine_map<(k, p, q) -> (p, k)>, affine_map<(k, p, q) -> (q, p)>]
      ins(%a, %b : tensor<5x4xi8>, tensor<6x5xi8>) outs(%first : tensor<4x6xi32>) -> tensor<4x6xi32>
  return %second : tensor<4x6xi32>
}

func.func @slices(%x: !matrix, %y: tensor<2x3x4xf32>) -> (!matrix, tensor<8x6xf32>) {
  %one = arith.constant 1 : index
  %piece = tensor.extract_slice %y[%one, 0, 1] [1, 3, 2] [1, 1, 2] : tensor<2x3x4xf32> to tensor<3x2xf32>
  %put = tensor.insert_slice %piece into %x[1, %one] [3, 2] [1, 3] : tensor<3x2xf32> into !matrix
  %flat = tensor.collapse_shape %y [[0, 1], [2]] : tensor<2x3x4xf32> into tensor<6x4xf32>
  %e = tensor.empty() : !matrix
  %turned = linalg.transpose ins(%flat : tensor<6x4xf32>) outs(%e : !matrix) permutation = [1, 0]
  %both = tensor.concat dim(0) %turned, %x : (!matrix, !matrix) -> tensor<8x6xf32>
  return %put, %both : !matrix, tensor<8x6xf32>
}

func.func @reshapes(%x: !matrix) -> (tensor<3x8xf32>, tensor<2x2x1x6xi32>) {
  %three = arith.constant 3 : index
  %eight = arith.constant 8 : index
  %shape = tensor.from_elements %three, %eight : tensor<2xindex>
  %any = tensor.reshape %x(%shape) : (!matrix, tensor<2xindex>) -> tensor<?x?xf32>
  %fixed = tensor.cast %any : tensor<?x?xf32> to tensor<3x8xf32>
  %split = tensor.expand_shape %x [[0, 1, 2], [3]] output_shape [2, 2, 1, 6] : !matrix into tensor<2x2x1x6xf32>
  %bits = arith.bitcast %split : tensor<2x2x1x6xf32> to tensor<2x2x1x6xi32>
  return %fixed, %bits : tensor<3x8xf32>, tensor<2x2x1x6xi32>
}

func.func @padding(%x: !matrix, %filler: tensor<f32>) -> (tensor<7x7xf32>, tensor<2x2x4x3xf32>) {
  %value = tensor.extract %filler[] : tensor<f32>
  %two = arith.constant 2 : index
  %padded = tensor.pad %x low[%two, 0] high[1, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %value : f32
  } : !matrix to tensor<7x7xf32>
  %zero = arith.constant 0.5 : f32
  %e = tensor.empty() : tensor<2x2x4x3xf32>
  %packed = linalg.pack %x padding_value(%zero : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, 3] into %e : !matrix -> tensor<2x2x4x3xf32>
  return %padded, %packed : tensor<7x7xf32>, tensor<2x2x4x3xf32>
}

func.func @unpack(%x: tensor<3x2x2x4xf32>) -> tensor<2x7x3xf32> {
  %e = tensor.empty() : tensor<2x7x3xf32>
  %r = linalg.unpack %x outer_dims_perm = [2, 0, 1] inner_dims_pos = [1] inner_tiles = [4] into %e : tensor<3x2x2x4xf32> -> tensor<2x7x3xf32>
  return %r : tensor<2x7x3xf32>
}

func.func private @doubled(%x: tensor<?x6xf32>) -> tensor<?x6xf32> {
  %zero = arith.constant 0 : index
  %rows = tensor.dim %x, %zero : tensor<?x6xf32>
  %some = arith.cmpi sgt, %rows, %zero : index
  cf.assert %some, "no rows"
  %two = arith.constant 2.0 : f32
  %e = tensor.empty(%rows) : tensor<?x6xf32>
  %twos = linalg.fill ins(%two : f32) outs(%e : tensor<?x6xf32>) -> tensor<?x6xf32>
  %r = arith.mulf %x, %twos : tensor<?x6xf32>
  return %r : tensor<?x6xf32>
}

func.func @calls(%x: !matrix) -> !matrix {
  %open = tensor.cast %x : !matrix to tensor<?x6xf32>
  %once = func.call @doubled(%open) : (tensor<?x6xf32>) -> tensor<?x6xf32>
  %kept = util.optimization_barrier %once : tensor<?x6xf32>
  %again = call @doubled(%kept) : (tensor<?x6xf32>) -> tensor<?x6xf32>
  %closed = tensor.cast %again : tensor<?x6xf32> to !matrix
  return %closed : !matrix
}

func.func @elements(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<2xf32>) {
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %a = tensor.extract %x[%one] : tensor<4xf32>
  %wide = arith.constant 0.125 : f64
  %b = arith.truncf %wide : f64 to f32
  %weights = arith.constant dense_resource<weights> : tensor<4xf32>
  %put = tensor.insert %a into %weights[%three] : tensor<4xf32>
  %pair = tensor.from_elements %b, %a : tensor<2xf32>
  return %put, %pair : tensor<4xf32>, tensor<2xf32>
}

func.func @composed(%x: tensor<24xi32>, %y: tensor<24xf32>) -> (tensor<24xi32>, tensor<24xi32>, tensor<24xf32>) {
  %big = arith.constant dense<123456789> : tensor<24xi32>
  %scaled = arith.muli %x, %big overflow<none> : tensor<24xi32>
  %low, %high = arith.mulsi_extended %scaled, %big : tensor<24xi32>
  %leading = math.ctlz %x : tensor<24xi32>
  %three = arith.constant dense<3> : tensor<24xi32>
  %cube = math.fpowi %y, %three : tensor<24xf32>, tensor<24xi32>
  return %high, %leading, %cube : tensor<24xi32>, tensor<24xi32>, tensor<24xf32>
}

{-# dialect_resources: { builtin: { weights: "0x040000000000803F000000400000404000008040" } } #-}
