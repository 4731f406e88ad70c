"""Small ONNX models for tests, and two ways to run one without a device."""

import numpy as np

import iree_spv
from iree_spv import reference
from iree_spv.frontend.onnx import read_onnx
from tests.support import needs

onnx = needs.module("onnx")


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by commas; an empty one is an input left out."""
    return onnx.helper.make_node(
        op, inputs.split(",") if inputs else [], outputs.split(","), **attributes
    )


def model(nodes, inputs, constants=None, outputs="y", opset=21):
    """`inputs` maps each name to an example array, or to the shape of an f32 tensor."""
    infos = []
    for name, given in inputs.items():
        is_shape = isinstance(given, tuple)
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype("f4") if is_shape else given.dtype)
        infos.append(
            onnx.helper.make_tensor_value_info(name, code, given if is_shape else given.shape)
        )
    stored = [onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split(",")]
    graph = onnx.helper.make_graph(nodes, "test", infos, results, stored)
    opsets = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def specialize(source, arrays, **cut):
    read = read_onnx(source, **cut)
    arrays = [np.asarray(array) for array in arrays]
    contents = {k: arrays[k] for k, given in enumerate(read.parameters) if given.decides_shapes}
    return read.specialize([array.shape for array in arrays], contents)


def run_reference(source, arrays, **cut):
    return reference.evaluate(specialize(source, arrays, **cut), arrays)


def _multiplies_unsigned_by_signed(proto):
    types = {tensor.name: tensor.data_type for tensor in proto.graph.initializer}
    mixed = [onnx.TensorProto.UINT8, onnx.TensorProto.INT8]
    return any(
        [types.get(name) for name in product.input[2:4]] == mixed
        for product in proto.graph.node
        if product.op_type in ("QLinearConv", "QLinearMatMul", "QGemm")
    )


def run_onnxruntime(proto, arrays):
    runtime = needs.module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if _multiplies_unsigned_by_signed(proto):
        # Without VNNI, its kernels for these saturate at 16 bits. The cure is an optimiser pass.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session = runtime.InferenceSession(proto.SerializeToString(), options)
    names = [given.name for given in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def assert_matches_onnxruntime(proto, arrays, device=None, tolerance=1e-5, **options):
    """Run on a device, or else through the NumPy reference."""
    if device is None:
        results = run_reference(proto, arrays)
    else:
        with iree_spv.compile(proto, device=device, **options) as program:
            results = program(*arrays)
        results = results if isinstance(results, tuple) else [results]
    for got, wanted in zip(results, run_onnxruntime(proto, arrays), strict=True):
        assert reference.compare(got, wanted, tolerance) is None


def one_node(op, inputs, constants=(), outputs="y", opset=21, **attributes):
    """A model and its arguments. The operands are the inputs, then the constants; None is none."""
    named = {f"x{k}": np.asarray(x) for k, x in enumerate(inputs) if x is not None}
    stored = {f"c{k}": x for k, x in enumerate(constants) if x is not None}
    names = [f"x{k}" for k in range(len(inputs))] + [f"c{k}" for k in range(len(constants))]
    operands = ",".join(name * (name in named or name in stored) for name in names)
    proto = model([node(op, operands, outputs, **attributes)], named, stored, outputs, opset)
    if domain := attributes.get("domain"):
        proto.opset_import.add(domain=domain, version=1)
    return proto, list(named.values())
