"""ONNX Runtime on the CPU: the layer as a graph, which it fuses and packs by itself."""

import math

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from peers.arrays import PeerCall, addends, attention_mask, int4_weights
from warptune.internal.host import host_cpu
from warptune_workers.backends.cpu import aligned_copy

_CONTRIB = "com.microsoft"
_OPSETS = (helper.make_opsetid("", 20), helper.make_opsetid(_CONTRIB, 1))
_IR_VERSION = 10
_FLOAT32_MATH, _INT8_MATH = 1, 4  # MatMulNBits's accuracy levels
_DYNAMIC = None  # in place of a level: DynamicQuantizeMatMul
_LONGEST_BLOCK = 128  # of MatMulNBits, in place of a longer group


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

    def model(self, results):
        inputs = [_declared(name, array) for name, array in self.feeds.items()]
        outputs = [_declared(name, array) for name, array in results.items()]
        graph = helper.make_graph(self.nodes, "layer", inputs, outputs, self.initializers)
        return helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION)


def session(workload, inputs, device, accuracy=_FLOAT32_MATH):
    graph, shape = _Graph(), workload.output.shape
    if workload.op == "conv2d":
        result = _convolution(graph, workload, inputs)
    else:
        result = _product(graph, workload, inputs, accuracy)
        shape = shape[1:] if workload.batch == 1 else shape
    return _runner(graph, result, aligned_copy(np.zeros(shape, workload.dtype)))


def multi_head_attention(workload, inputs, device):
    """Its queries and result are `blhd`. It cannot share keys, so they are repeated beforehand."""
    graph, (q, k, v) = _Graph(), workload.by_head(inputs)
    k, v = (np.repeat(each, workload.group, axis=1) for each in (k, v))
    is_bhld = workload.key_layout == "bhld"
    arrays = [_side_by_side(q), *(aligned_copy(x) if is_bhld else _side_by_side(x) for x in (k, v))]
    operands = [*map(graph.input, arrays), "", ""]
    is_square = workload.q_length == k.shape[2] and workload.mask == "none"
    is_unidirectional = workload.causal and is_square and not workload.window
    if not is_unidirectional and (mask := attention_mask(workload, inputs)) is not None:
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        bias = np.broadcast_to(bias, (*bias.shape[:2], workload.q_length, k.shape[2]))
        operands.append(graph.input(aligned_copy(bias.astype(workload.dtype))))
    options = {"num_heads": workload.heads, "unidirectional": int(is_unidirectional)}
    result = graph.node(
        "MultiHeadAttention", *operands, domain=_CONTRIB, scale=workload.score_scale, **options
    )
    return _attention_runner(graph, result, workload, arrays[0])


def group_query_attention(workload, inputs, device):
    """With its cache in place. Unlike ours, it also copies the new keys and values there."""
    graph, (q, k, v), (batch, queries, keys) = _Graph(), workload.by_head(inputs), workload.sizes
    arrays = [_side_by_side(each[:, :, -queries:]) for each in (q, k, v)]
    arrays += [aligned_copy(np.ascontiguousarray(each)) for each in (k, v)]
    arrays += [np.full(batch, keys - 1, np.int32), np.array([keys], np.int32)]
    options = {"num_heads": workload.heads, "kv_num_heads": workload.kv_heads}
    options |= {"scale": workload.score_scale, "local_window_size": workload.window or -1}
    result = graph.node(
        "GroupQueryAttention", *map(graph.input, arrays), domain=_CONTRIB, **options
    )
    cache = {"present_key": arrays[3], "present_value": arrays[4]}
    graph.nodes[-1].output.extend(cache)
    return _attention_runner(graph, result, workload, arrays[0], cache)


def _side_by_side(heads):
    """[batch, heads, length, head_dim] as [batch, length, heads * head_dim]."""
    batch, _, length, _ = heads.shape
    return aligned_copy(np.ascontiguousarray(heads.swapaxes(1, 2)).reshape(batch, length, -1))


def _attention_runner(graph, result, workload, like, in_place=None):
    run = _runner(graph, result, aligned_copy(np.zeros_like(like)), in_place).function
    out = run().reshape(*like.shape[:2], workload.heads, workload.head_dim)
    view = out.swapaxes(1, 2) if workload.layout == "bhld" else out

    def attend():
        run()
        return view

    return PeerCall(attend)


def _runner(graph, result, out, in_place=None):
    """`in_place` has further outputs, each with the input that it overwrites."""
    outputs = {result: out, **(in_place or {})}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host_cpu().threads
    model = graph.model(outputs).SerializeToString()
    runner = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = runner.io_binding()  # so that a call neither copies nor allocates
    for name, array in graph.feeds.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(held=graph.feeds):
        runner.run_with_iobinding(binding)
        return out

    return PeerCall(run)


def int8_session(workload, inputs, device):
    return session(workload, inputs, device, _INT8_MATH)


def dynamic_session(workload, inputs, device):
    return session(workload, inputs, device, _DYNAMIC)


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
    if accuracy is _DYNAMIC:
        weights = map(graph.constant, (inputs["qweight"].T, inputs["scales"][:, 0]))
        a = graph.input(inputs["a"][0])
        y = graph.node("DynamicQuantizeMatMul", a, *weights, domain=_CONTRIB)
    elif workload.quant:
        y = _matmul_nbits(graph, workload, inputs, accuracy)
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


def _matmul_nbits(graph, workload, inputs, accuracy):
    """Its kernels are faster without zero points, so it gets none where the format has none."""
    a, bits, block = graph.input(inputs["a"][0]), workload.quant.bits, workload.group_size
    if bits == 8:
        codes, scales, zeros = inputs["qweight"].view(np.uint8) ^ 128, inputs["scales"], []
    else:
        codes, zeros, scales, order = int4_weights(workload, inputs)
        if order is not None:
            a = graph.node("Gather", a, graph.constant(order), axis=1)
        zeros = [zeros]
        if workload.quant.format == "mlc":
            codes, scales, zeros = 15 - codes, -scales, []
    if workload.groups == 1:
        block = math.gcd(workload.k, _LONGEST_BLOCK)
        scales, *zeros = (each.repeat(workload.k // block, axis=1) for each in (scales, *zeros))
    codes = (codes if bits == 8 else _two_to_a_byte(codes)).reshape(*scales.shape, -1)
    constants = map(graph.constant, (codes, scales, *map(_two_to_a_byte, zeros)))
    sizes = {"K": workload.k, "N": workload.columns, "bits": bits, "block_size": block}
    return graph.node(
        "MatMulNBits", a, *constants, domain=_CONTRIB, accuracy_level=accuracy, **sizes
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
