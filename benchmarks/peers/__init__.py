"""The libraries that a tuned kernel is timed beside. Constants are packed beforehand, as ours are.

A peer is a function from a workload, its inputs and a PyTorch device's name to a `PeerCall`.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warptune.internal.host import can_run, host_cpu

# What holds the libraries to AVX2. ONNX Runtime has no such switch, so it may use more.
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
}

_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is ARM's
_LOOSE_ERROR = 3e-2  # enough to show that a peer computes the same thing
_ROUNDED_ERROR = 0.2  # the same, where it rounds `a` in its own way and its sums may saturate


class Peer(NamedTuple):
    function: str  # as module.name, imported late so that a missing library fails only its peers
    ranked: bool = True  # false in another type or instruction set: its time is only shown

    @property
    def uses_torch(self):
        return not self.function.startswith(("arrays.", "onnx_runtime."))

    def prepare(self, workload, inputs, device):
        module, name = self.function.split(".")
        return getattr(import_module(f"peers.{module}"), name)(workload, inputs, device)

    def error_bound(self, workload):
        """In 16 bits, libraries round between the steps that we fuse."""
        if getattr(workload, "has_8_bit_operand", False):
            return _ROUNDED_ERROR
        if self.ranked and workload.dtype == "float32" and not allows_tf32(workload):
            return workload.default_error_bound
        return _LOOSE_ERROR


def peers_for(workload, on_gpu, with_compile=False):
    """The peers that apply, by the names that the table shows."""
    if workload.op == "attention":
        return _gpu_attention(workload) if on_gpu else _cpu_attention(workload)
    quantized = getattr(workload, "quant", None) is not None
    if workload.op == "conv2d":
        found = _gpu_convolutions(workload) if on_gpu else _cpu_convolutions(workload)
    elif quantized:
        found = _gpu_quantized(workload) if on_gpu else _cpu_quantized(workload)
    else:
        found = _gpu_products(workload) if on_gpu else _cpu_products(workload)
    if not on_gpu and not quantized and unfused(workload) != workload:
        found["Inductor"] = Peer("pytorch.inductor")
    if workload.dtype == "bfloat16":  # ONNX Runtime has no such kernels on a CPU
        found = {name: peer for name, peer in found.items() if "ONNX" not in name}
    if "ONNX Runtime" in found and host_cpu().isa == "avx2" and can_run("avx512"):
        found["ONNX Runtime"] = found["ONNX Runtime"]._replace(ranked=False)
    if with_compile:
        found["torch.compile"] = Peer("pytorch.max_autotune", ranked=not quantized)
    return found


def allows_tf32(workload):
    return getattr(workload, "allow_tf32", False)


def why_unfair(workload):
    """Why a speedup on this CPU would prove nothing, or None."""
    flags = Path("/proc/cpuinfo").read_text().split()
    has_bfloat16 = not _BFLOAT16_FLAGS.isdisjoint(flags) and host_cpu().isa != "avx2"
    if workload.dtype == "bfloat16" and not has_bfloat16:
        return "without bfloat16 instructions, the peers have no fast kernels for it"
    return None


def as_array(workload, result):
    """A peer's result on the host, with the workload's axes."""
    if isinstance(result, np.ndarray):
        return result
    if workload.layout == "nhwc":
        result = result.permute(0, 2, 3, 1)
    return result.detach().float().cpu().numpy()


def unfused(workload):
    """The same product with no epilogue. A gated layer keeps both halves of its columns."""
    if workload.op == "attention":
        return workload
    fields = {"bias": False, "activation": "none", "alpha": 1, "residual": "none"}
    fields["constants"] = [name for name in workload.constants if name not in ("bias", "residual")]
    if getattr(workload, "gated", False):
        fields |= {"gated": False, "n": workload.columns}
    return type(workload).model_validate(workload.to_json() | fields)


def _gpu_attention(workload):
    if workload.dtype == "float32" or workload.mask != "none":  # flash takes neither
        return {"PyTorch": Peer("attention.default")}
    return {"PyTorch flash": Peer("attention.flash"), "cuDNN": Peer("attention.cudnn")}


def _cpu_attention(workload):
    found = {"PyTorch": Peer("attention.default")}
    if workload.q_length == 1 and workload.group > 1 and workload.mask == "none":
        found["PyTorch, heads as rows"] = Peer("attention.grouped")
    if workload.dtype == "float32":
        found["MultiHeadAttention"] = Peer("onnx_runtime.multi_head_attention")
    is_causal = workload.causal or workload.q_length == 1
    if is_causal and workload.dtype != "bfloat16" and workload.mask == "none":
        found["GroupQueryAttention"] = Peer("onnx_runtime.group_query_attention")
    return found


def _cpu_convolutions(workload):
    found = {
        "PyTorch": Peer("pytorch.eager"),
        "oneDNN": Peer("intel.onednn_convolution"),
        "ONNX Runtime": Peer("onnx_runtime.session"),
    }
    if workload.residual != "none" and workload.activation in ("none", "relu"):
        found["oneDNN in place"] = Peer("intel.onednn_convolution_in_place")
    return found


def _gpu_convolutions(workload):
    found = {"cuDNN": Peer("pytorch.eager")}
    fusable = workload.residual != "after_activation" and not workload.out_dtype
    if workload.activation == "relu" and fusable:
        found["cuDNN fused"] = Peer("pytorch.cudnn_fused")
    return found


def _cpu_products(workload):
    found = {"PyTorch": Peer("pytorch.eager"), "ONNX Runtime": Peer("onnx_runtime.session")}
    if workload.dtype == "float32" and workload.activation == "none" and not workload.gated:
        found["NumPy"] = Peer("arrays.numpy_product")
    if workload.batch == 1 and "b" in workload.constants:
        found["oneDNN"] = Peer("intel.onednn_linear")
        if workload.dtype == "float32":
            found["MKL packed"] = Peer("intel.mkl_linear")
    return found


def _gpu_products(workload):
    found = {"cuBLAS": Peer("pytorch.eager")}
    fusable = workload.residual != "before_activation" and not workload.gated
    if (
        workload.batch == 1
        and workload.bias
        and workload.activation in ("relu", "gelu")
        and fusable
    ):
        found["cuBLASLt fused"] = Peer("pytorch.cublas_fused")
    return found


def _cpu_quantized(workload):
    if workload.types.a != "int8":
        return _cpu_int4() if workload.quant.bits == 4 else {"PyTorch": Peer("pytorch.eager")}
    found = {"ONNX Runtime, MatMulNBits": Peer("onnx_runtime.int8_session")}
    if workload.quant.bits == 8 and workload.groups == 1:
        found["ONNX Runtime"] = Peer("onnx_runtime.dynamic_session")
        found["oneDNN"] = Peer("intel.onednn_dynamic_linear")
    return found


def _cpu_int4():
    return {
        "PyTorch int4": Peer("int4.pytorch"),
        "ONNX Runtime": Peer("onnx_runtime.session"),
        "PyTorch int4, bfloat16 inputs": Peer("int4.pytorch_bfloat16", ranked=False),
        "ONNX Runtime, int8 inputs": Peer("onnx_runtime.int8_session", ranked=False),
        "oneDNN, dense weights": Peer("intel.onednn_linear", ranked=False),
    }


def _gpu_quantized(workload):
    quant = workload.quant
    if quant.bits == 4:
        return _gpu_int4()
    if quant.activations == "fp8" and workload.groups == 1:
        return {"torch._scaled_mm": Peer("gpu_8_bits.scaled_mm")}
    # `_int_mm` takes no groups, and needs more than 16 rows.
    if quant.activations == "int8" and workload.groups == 1 and workload.m > 16:
        return {"torch._int_mm": Peer("gpu_8_bits.int_mm")}
    return {"Inductor, widened": Peer("gpu_8_bits.widened")}


def _gpu_int4():
    found = {
        "PyTorch int4": Peer("int4.pytorch_bfloat16"),  # on a GPU it takes no other type
        "cuBLAS, dense weights": Peer("pytorch.eager", ranked=False),
    }
    if find_spec("vllm"):
        found["Marlin"] = Peer("int4.marlin")
    return found
