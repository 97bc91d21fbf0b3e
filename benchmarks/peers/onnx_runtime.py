"""ONNX Runtime on the CPU: the layer as a graph, which it fuses and packs by itself."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from peers.arrays import PeerCall, addends, int4_weights
from warptune.internal.host import host_cpu
from warptune_workers.backends.cpu import aligned_copy

_OPSETS = (helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1))
_IR_VERSION = 10
_FLOAT32_MATH, _INT8_MATH = 1, 4  # MatMulNBits's accuracy levels


class _Graph:
    """Builds a graph. Each method returns the name of the value that it adds."""

    def __init__(self):
        self.nodes, self.initializers, self.feeds = [], [], {}

    def input(self, array):
        name = f"input{len(self.feeds)}"
        self.feeds[name] = array
        return name

    def constant(self, array):
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array, order="C"), name))
        return name

    def node(self, op, *operands, **attributes):
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, operands, [name], **attributes))
        return name

    def model(self, result, like):
        inputs = [_declared(name, array) for name, array in self.feeds.items()]
        outputs = [_declared(result, like)]
        graph = helper.make_graph(self.nodes, "layer", inputs, outputs, self.initializers)
        return helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION)


def session(workload, inputs, device, accuracy=_FLOAT32_MATH):
    graph, shape = _Graph(), workload.output.shape
    if workload.op == "conv2d":
        result = _convolution(graph, workload, inputs)
    else:
        result = _product(graph, workload, inputs, accuracy)
        shape = shape[1:] if workload.batch == 1 else shape
    out = aligned_copy(np.zeros(shape, workload.dtype))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host_cpu().threads
    model = graph.model(result, out).SerializeToString()
    runner = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = runner.io_binding()  # so that a call neither copies nor allocates
    for name, array in graph.feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(result, "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def run(held=graph.feeds):
        runner.run_with_iobinding(binding)
        return out

    return PeerCall(run)


def int8_session(workload, inputs, device):
    return session(workload, inputs, device, _INT8_MATH)


def _convolution(graph, workload, inputs):
    channels_last = workload.layout == "nhwc"

    def image(array):
        name = graph.input(array)
        return graph.node("Transpose", name, perm=(0, 3, 1, 2)) if channels_last else name

    w = inputs["w"].transpose(3, 2, 0, 1) if channels_last else inputs["w"]
    operands = [image(inputs["x"]), graph.constant(w * workload.alpha)]
    if workload.bias:
        operands.append(graph.constant(inputs["bias"]))
    window = {"strides": workload.stride, "pads": workload.pads, "dilations": workload.dilation}
    y = graph.node("Conv", *operands, group=workload.groups, **window)
    if workload.residual == "before_activation":
        y = graph.node("Add", y, image(inputs["residual"]))
    y = _activated(graph, workload, y)
    if channels_last:
        y = graph.node("Transpose", y, perm=(0, 2, 3, 1))
    if workload.residual == "after_activation":
        y = graph.node("Add", y, graph.input(inputs["residual"]))
    return y


def _product(graph, workload, inputs, accuracy):
    bias, residual = addends(workload, inputs)
    if workload.quant:
        y = _int4_product(graph, workload, inputs, accuracy)
    else:
        y = graph.node("MatMul", *(_matrix(graph, workload, inputs, name) for name in "ab"))
    if workload.alpha != 1:
        y = graph.node("Mul", y, graph.constant(np.array(workload.alpha, workload.dtype)))
    if bias is not None:
        y = graph.node("Add", y, graph.constant(bias))
    if workload.residual == "before_activation":
        y = graph.node("Add", y, graph.input(residual))
    if workload.gated:
        graph.nodes.append(helper.make_node("Split", [y], ["gate", "up"], axis=-1, num_outputs=2))
        y = graph.node("Mul", _activated(graph, workload, "gate"), "up")
    else:
        y = _activated(graph, workload, y)
    if workload.residual == "after_activation":
        y = graph.node("Add", y, graph.input(residual))
    return y


def _matrix(graph, workload, inputs, name):
    array = inputs[name][0] if workload.batch == 1 else inputs[name]
    transposed = workload.layout["ab".index(name)] == "t"
    if name in workload.constants:
        return graph.constant(array.swapaxes(-1, -2) if transposed else array)
    if transposed:
        axes = (1, 0) if workload.batch == 1 else (0, 2, 1)
        return graph.node("Transpose", graph.input(array), perm=axes)
    return graph.input(array)


def _int4_product(graph, workload, inputs, accuracy):
    weights, a = int4_weights(workload, inputs), graph.input(inputs["a"][0])
    if weights.order is not None:
        a = graph.node("Gather", a, graph.constant(weights.order), axis=1)
    codes = _two_to_a_byte(weights.codes).reshape(workload.columns, workload.groups, -1)
    constants = map(graph.constant, (codes, weights.scales, _two_to_a_byte(weights.zeros)))
    sizes = {"K": workload.k, "N": workload.columns, "bits": 4, "block_size": workload.group_size}
    return graph.node(
        "MatMulNBits", a, *constants, domain="com.microsoft", accuracy_level=accuracy, **sizes
    )


def _two_to_a_byte(nibbles):
    even = np.pad(nibbles, ((0, 0), (0, nibbles.shape[1] % 2))).astype(np.uint8)
    return even[:, ::2] | even[:, 1::2] << 4


def _activated(graph, workload, y):
    match workload.activation:
        case "relu":
            return graph.node("Relu", y)
        case "silu":
            return graph.node("Mul", y, graph.node("Sigmoid", y))
        case "gelu":
            return graph.node("Gelu", y, approximate="tanh")
        case "gelu_erf":
            return graph.node("Gelu", y)
        case "relu6":
            ends = (graph.constant(np.array(end, workload.dtype)) for end in (0, 6))
            return graph.node("Clip", y, *ends)
        case "hardswish":
            return graph.node("HardSwish", y)
    return y


def _declared(name, array):
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, array.shape)
