"""A matrix product whose operands and result are pluggable. Every main loop computes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd

from warptune.operators.fused import FusedWorkload
from warptune.operators.product import ProductWorkload
from warptune.workloads import Conv2d
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import Type
from warptune_compiler.templates.epilogue import PLAIN, ColumnInput, Epilogue, Input, epilogue_of
from warptune_compiler.templates.template import Arguments


@dataclass(frozen=True)
class Dense:
    """A stack of matrices, [batch, row, k] or else [batch, k, row]. The rows are m, or n."""

    tensor: Tensor
    k_major: bool

    @property
    def type(self) -> Type:
        return self.tensor.type

    @property
    def contiguous(self) -> Expr:
        """Runs along the contiguous axis start at multiples of this, and do not cross one."""
        return self.tensor.shape[2]

    def at(self, batch: Index, row: Index, k: Index) -> Ref:
        return self.tensor.at(batch, row, k) if self.k_major else self.tensor.at(batch, k, row)

    def locate(self, batch: Expr, row: Expr, k: Expr, offset: Expr) -> tuple[Ref, Expr]:
        """The element at `k + offset`, and whether it is there to be read rather than zero."""
        return self.at(batch, row, k + offset), const(True)


@dataclass(frozen=True)
class Patches:
    """An image as a matrix: a row for each output pixel, and k in the order of the weights."""

    conv: Conv2d
    image: Tensor

    @property
    def type(self) -> Type:
        return self.image.type

    @property
    def k_major(self) -> bool:
        return self.conv.layout == "nhwc"

    @property
    def contiguous(self) -> Expr:
        return const(self.conv.in_channels if self.k_major else 1)

    def locate(self, batch: Expr, row: Expr, k: Expr, offset: Expr) -> tuple[Ref, Expr]:
        channels, taps = self.conv.in_channels, self.conv.kernel[0] * self.conv.kernel[1]
        if not self.k_major:
            return self.tap(row, (k + offset) % taps, (k + offset) // taps)
        if k.facts and offset.high < gcd(k.facts.multiple, channels):
            # The whole tile has one tap, so its threads can share the division.
            return self.tap(row, k // channels, k % channels + offset)
        return self.tap(row, (k + offset) // channels, (k + offset) % channels)

    def tap(self, row: Expr, tap: Expr, channel: Expr) -> tuple[Ref, Expr]:
        conv = self.conv
        line, x = row // conv.out_width, row % conv.out_width
        image, y = line // conv.out_height, line % conv.out_height
        y, x = (
            at * conv.stride[axis] - conv.padding[axis] + step * conv.dilation[axis]
            for axis, at, step in ((0, y, tap // conv.kernel[1]), (1, x, tap % conv.kernel[1]))
        )
        return pixel(conv, self.image, image, y, x, channel), is_inside(conv, y, x)


Operand = Dense | Patches
ProductOrConv = ProductWorkload | Conv2d


def pixel(conv: Conv2d, tensor: Tensor, image: Index, y: Index, x: Index, channel: Index) -> Ref:
    if conv.layout == "nhwc":
        return tensor.at(image, y, x, channel)
    return tensor.at(image, channel, y, x)


def is_inside(conv: Conv2d, y: Expr, x: Expr) -> Expr:
    return (y >= 0) & (y < conv.height) & (x >= 0) & (x < conv.width)


@dataclass(frozen=True)
class Result:
    """Where sums go, after the epilogue.

    The tensor is [batch, m, n]; or, as `planes`, [image, n, pixel] with all images' pixels as m.
    """

    tensor: Tensor
    epilogue: Epilogue = PLAIN
    inputs: Mapping[str, Tensor] = field(default_factory=dict, hash=False)  # the epilogue's
    planes: bool = False

    @property
    def type(self) -> Type:
        return self.tensor.type

    @property
    def rows(self) -> Expr:
        shape = self.tensor.shape
        return shape[0] * shape[2] if self.planes else shape[1]

    @property
    def columns(self) -> Expr:
        return self.tensor.shape[1 if self.planes else 2]

    @property
    def contiguous(self) -> Expr:
        return const(1) if self.planes else self.columns

    def at(self, batch: Index, row: Expr, column: Index) -> Ref:
        return self._element(self.tensor, batch, row, column)

    def input_at(self, input: Input, batch: Index, row: Expr, column: Expr) -> Ref:
        """What the epilogue reads of that input, for this element of the result."""
        tensor = self.inputs[input.name]
        if isinstance(input, ColumnInput):
            return tensor.at(column + self.columns * input.half)
        return self._element(tensor.reshape(*self.tensor.shape), batch, row, column)

    def _element(self, tensor: Tensor, batch: Index, row: Expr, column: Index) -> Ref:
        if self.planes:
            pixels = tensor.shape[2]
            return tensor.at(row // pixels, column, row % pixels)
        return tensor.at(batch, row, column)


@dataclass(frozen=True)
class Product:
    batch: Expr
    m: Expr
    n: Expr
    k: Expr
    a: Operand
    b: Dense
    result: Result

    @cached_property
    def largest(self) -> tuple[int, int, int, int]:
        """Batch, m, n and k: what rules and features go by."""
        return self.batch.high, self.m.high, self.n.high, self.k.high


def least(size: Expr) -> int:
    assert size.facts is not None
    return size.facts.low


def suits(workload: ProductOrConv) -> bool:
    """Whether `product_of` takes it."""
    if isinstance(workload, Conv2d):
        return workload.algorithm != "winograd"
    return workload.quant is None


def product_of(workload: ProductOrConv, arguments: Arguments) -> Product:
    if isinstance(workload, Conv2d):
        return _implicit_gemm(workload, arguments)
    a = Dense(arguments["a"], workload.layout[0] == "n")
    b = Dense(arguments["b"], workload.layout[1] == "t")
    batch, m, n = arguments["out"].shape
    k = a.tensor.shape[2 if a.k_major else 1]
    return Product(batch, m, n, k, a, b, result_of(workload, arguments))


def result_of(workload: FusedWorkload, arguments: Arguments) -> Result:
    out, epilogue = arguments["out"], epilogue_of(workload)
    if not isinstance(workload, Conv2d):
        return Result(out, epilogue, arguments.tensors)
    images, pixels = out.shape[0], workload.out_height * workload.out_width
    planes, n = workload.layout == "nchw", workload.out_channels
    shaped = out.reshape(images, n, pixels) if planes else out.reshape(1, images * pixels, n)
    return Result(shaped, epilogue, arguments.tensors, planes)


def pixel_row(conv: Conv2d, image: Expr, y: Expr, x: Expr) -> Expr:
    """An output pixel's row in the convolution's `Result`."""
    return (image * conv.out_height + y) * conv.out_width + x


def _implicit_gemm(conv: Conv2d, arguments: Arguments) -> Product:
    x, w = arguments["x"], arguments["w"]
    images, pixels = x.shape[0], conv.out_height * conv.out_width
    m, n = images * pixels, const(conv.out_channels)
    k = const(conv.in_channels * conv.kernel[0] * conv.kernel[1])
    planes = conv.layout == "nchw"
    a: Operand = Patches(conv, x)
    if not planes and (conv.kernel, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0)):
        a = Dense(x.reshape(1, m, k), True)
    b = Dense(w.reshape(1, n, k), True) if planes else Dense(w.reshape(1, k, n), False)
    return Product(const(1), m, n, k, a, b, result_of(conv, arguments))
