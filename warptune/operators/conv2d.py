"""Two-dimensional convolution."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from warptune.errors import InputError
from warptune.internal import normalize
from warptune.operators.fields import Dimension, Size, one_of
from warptune.operators.fused import FusedWorkload, chunks
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import Exact, KernelTraits, RangeRule, Tensors

_MAX_REACH = 1024  # of a kernel, stride, padding or dilation

Padding = tuple[int, int] | tuple[int, int, int, int]


def _padding(value: object) -> tuple[int, ...]:
    """Two numbers where opposite sides are alike, else four."""
    if not isinstance(value, list | tuple) or len(value) == 2:
        return normalize.pair(0, _MAX_REACH)(value)
    if len(value) != 4:
        raise ValueError("must be a whole number, [height, width] or [top, left, bottom, right]")
    sides = tuple(normalize.whole(side, 0, _MAX_REACH) for side in value)
    return sides[:2] if sides[:2] == sides[2:] else sides


_Pair = Annotated[
    tuple[int, int],
    BeforeValidator(normalize.pair(1, _MAX_REACH), json_schema_input_type=int | tuple[int, int]),
]


class Conv2d(FusedWorkload):
    op: Literal["conv2d"] = "conv2d"
    batch: Dimension = 1
    height: Size
    width: Size
    in_channels: Size
    out_channels: Size
    kernel: _Pair = (3, 3)
    stride: _Pair = (1, 1)
    padding: Annotated[Padding, BeforeValidator(_padding, int | Padding)] = (0, 0)
    """It starts with the top and the left in either form; `pads` has all four sides."""
    dilation: _Pair = (1, 1)
    groups: Size = 1
    layout: Annotated[Literal["nhwc", "nchw"], one_of("nhwc", "nchw")] = "nhwc"
    algorithm: Annotated[
        Literal["auto", "winograd", "implicit_gemm"], one_of("auto", "winograd", "implicit_gemm")
    ] = "auto"

    constraints: ClassVar[tuple[str, ...]] = (*FusedWorkload.constraints, "algorithm")
    major_fields: ClassVar[tuple[str, ...]] = ("layout", "kernel")

    @property
    def pads(self) -> tuple[int, ...]:
        """Top, left, bottom and right."""
        return (*self.padding[:2], *self.padding[-2:])

    @property
    def out_height(self) -> int:
        return self._outputs(0, self.height)

    @property
    def out_width(self) -> int:
        return self._outputs(1, self.width)

    @property
    def is_depthwise(self) -> bool:
        """Whether each group reads one channel. It may write several."""
        return 1 < self.groups == self.in_channels

    @property
    def why_not_winograd(self) -> InputError | None:
        """The field that rules Winograd out, if one does."""
        for name, needed in (("kernel", 3), ("stride", 1), ("dilation", 1)):
            if (given := getattr(self, name)) != (needed, needed):
                return InputError(name, f"winograd needs {name} {needed}, not {list(given)}")
        if self.groups != 1:
            return InputError("groups", f"winograd needs one group, not {self.groups}")
        return None

    def may_use_winograd(self, device_kind: str) -> bool:
        """Whether its shape suits Winograd there. The CPU's also takes stride 2."""
        takes_stride = device_kind == "cpu" and self.stride == (2, 2)
        conv = self.model_copy(update={"stride": (1, 1)}) if takes_stride else self
        return conv.why_not_winograd is None

    @property
    def terms(self) -> int:
        return self.in_channels // self.groups * math.prod(self.kernel)

    @property
    def range_rules(self) -> Mapping[str, RangeRule]:
        return {"batch": RangeRule(1)}

    @property
    def independent_dimensions(self) -> tuple[str, ...]:
        return ("batch",)

    @property
    def default_constants(self) -> tuple[str, ...]:
        return ("w", "bias")

    @property
    def family(self) -> str:
        return f"{super().family} depthwise" if self.is_depthwise else super().family

    def accepts(self, kernel: KernelTraits) -> bool:
        return super().accepts(kernel) and self.algorithm in ("auto", kernel.algorithm)

    def _check(self) -> None:
        super()._check()
        for name in ("in_channels", "out_channels"):
            if getattr(self, name) % self.groups:
                raise InputError("groups", f"must divide {name}, which is {getattr(self, name)}")
        for name, outputs in (("height", self.out_height), ("width", self.out_width)):
            if outputs < 1:
                raise InputError("kernel", f"reaches further than the padded {name}")
        if self.algorithm == "winograd" and (reason := self.why_not_winograd):
            raise reason

    def _outputs(self, axis: int, size: int) -> int:
        reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1
        return (size + self.pads[axis] + self.pads[axis + 2] - reach) // self.stride[axis] + 1

    def _image(self, height: int, width: int, channels: int) -> tuple[int | str, ...]:
        axes = (height, width, channels) if self.layout == "nhwc" else (channels, height, width)
        return (*self._axes("batch"), *axes)

    def _operands(self) -> tuple[TensorSpec, ...]:
        channels = self.in_channels // self.groups, self.out_channels
        w = (*self.kernel, *channels) if self.layout == "nhwc" else (*channels[::-1], *self.kernel)
        x = self._image(self.height, self.width, self.in_channels)
        return TensorSpec("x", self.dtype, x), TensorSpec("w", self.dtype, w)

    def _output_shape(self) -> tuple[int | str, ...]:
        return self._image(self.out_height, self.out_width, self.out_channels)

    def _bias_size(self) -> int | str:
        return self.out_channels

    def _outline(self) -> str:
        words = [
            f"conv2d {self.batch}x{self.height}x{self.width}",
            f"{self.in_channels}->{self.out_channels} {self.kernel[0]}x{self.kernel[1]}",
        ]
        for name, plain in (("stride", 1), ("padding", 0), ("dilation", 1)):
            sides = getattr(self, name)
            if set(sides) != {plain}:
                shown = sides[:1] if len(set(sides)) == 1 else sides
                words.append(name[0] + ",".join(map(str, shown)))
        if self.groups != 1:
            words.append(f"g{self.groups}")
        words.append(self.layout)
        if self.algorithm != "auto":
            words.append(self.algorithm)
        return " ".join(words)

    def _biased_product(self, tensors: Tensors) -> Exact:
        """A sum of one matrix product for each filter tap and group."""
        x, w = tensors["x"], tensors["w"]
        if self.layout == "nchw":
            x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
        result = np.zeros((len(x), self.out_height, self.out_width, self.out_channels))
        for images in chunks(len(x), max(x[0].size, result[0].size)):
            wide = x[images].astype(np.float64)
            for i, j in np.ndindex(w.shape[:2]):
                rows, from_rows = self._inside(0, i)
                columns, from_columns = self._inside(1, j)
                window = wide[:, from_rows, from_columns]
                result[images, rows, columns] += self._by_group(window, w[i, j].astype(np.float64))
        result = self._scale_and_bias(result, tensors)
        return result.transpose(0, 3, 1, 2) if self.layout == "nchw" else result

    def _by_group(self, pixels: Exact, weights: Exact) -> Exact:
        """[..., in_channels] times one tap's [in_channels / groups, out_channels]."""
        sources = len(weights)
        left = pixels.reshape(-1, self.groups, sources).swapaxes(0, 1)
        right = weights.reshape(sources, self.groups, -1).swapaxes(0, 1)
        return (left @ right).swapaxes(0, 1).reshape(*pixels.shape[:-1], self.out_channels)

    def _inside(self, axis: int, tap: int) -> tuple[slice, slice]:
        """The outputs for which this tap falls inside the image, and the pixels it falls on."""
        size, outputs = (self.height, self.width)[axis], (self.out_height, self.out_width)[axis]
        stride, shift = self.stride[axis], tap * self.dilation[axis] - self.padding[axis]
        first = max(0, -(shift // stride))
        count = max(0, min(outputs, (size - 1 - shift) // stride + 1) - first)
        start = first * stride + shift
        return slice(first, first + count), slice(start, start + count * stride, stride)
