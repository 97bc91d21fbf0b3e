"""A matrix product whose operands and result are pluggable. Every main loop computes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd
from typing import Any, Generic

from typing_extensions import TypeVar

from warptune.operators.fused import FusedWorkload
from warptune.operators.product import ProductWorkload
from warptune.workloads import Conv2d
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.memory import Index, Ref, Tensor
from warptune_compiler.ir.types import Type
from warptune_compiler.parts.epilogue import PLAIN, ColumnInput, Epilogue, Input, epilogue_of
from warptune_compiler.parts.gating import UNGATED, Gating
from warptune_compiler.parts.template import Arguments


@dataclass(frozen=True)
class Dense:
    """A stack of matrices, [batch, row, k] or else [batch, k, row]. The rows are m, or n."""

    tensor: Tensor
    k_major: bool
    gating: Gating = UNGATED  # a gated layer's weights have the gate's rows, then as many again
    interleaved: bool = False  # the batch is the middle axis, as a convolution's groups are

    @property
    def type(self) -> Type:
        return self.tensor.type

    @property
    def rows(self) -> Expr:
        """The rows of one half."""
        outer = self.tensor.shape[0 if self.interleaved else 1]
        return self.gating.columns(outer if self.k_major else self.tensor.shape[2])

    @property
    def contiguous(self) -> Expr:
        """Runs along the contiguous axis start at multiples of this, and do not cross one."""
        return self.tensor.shape[2] if self.k_major else self.rows

    @property
    def pitch(self) -> Expr:
        """The elements from one contiguous line of a matrix to its next."""
        _, middle, inner = self.tensor.shape
        return middle * inner if self.interleaved else inner

    def at(self, batch: Index, row: Index, k: Index, half: Index = 0) -> Ref:
        row = self.rows * half + row
        outer, inner = (row, k) if self.k_major else (k, row)
        if self.interleaved:
            return self.tensor.at(outer, batch, inner)
        return self.tensor.at(batch, outer, inner)

    def locate(self, batch: Expr, row: Expr, k: Expr, offset: Expr) -> tuple[Ref, Expr]:
        """The element at `k + offset`, and whether it is there to be read rather than zero."""
        return self.at(batch, row, k + offset), const(True)

    def starts(self, batch: Index, row: Index, k: Index) -> list[Ref]:
        """That element in each half."""
        return [self.at(batch, row, k, half) for half in range(self.gating.halves)]


@dataclass(frozen=True)
class Patches:
    """An image as a matrix for each group: a row for each output pixel, and k as in the weights."""

    conv: Conv2d
    tensor: Tensor
    gating: Gating = UNGATED

    @property
    def type(self) -> Type:
        return self.tensor.type

    @property
    def k_major(self) -> bool:
        return self.conv.layout == "nhwc"

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return self.conv.in_channels // self.conv.groups

    @property
    def taps_touch(self) -> bool:
        """Whether a line of taps lies side by side in an `nhwc` image, away from the padding."""
        return self.conv.dilation[1] == 1 and self.conv.groups == 1

    @property
    def contiguous(self) -> Expr:
        if self.k_major:
            return const(self.channels)
        return const(self.conv.height * self.conv.width if is_pointwise(self.conv) else 1)

    def locate(self, batch: Expr, row: Expr, k: Expr, offset: Expr) -> tuple[Ref, Expr]:
        channels, taps = self.channels, self.conv.kernel[0] * self.conv.kernel[1]
        first = batch * channels
        if not self.k_major:
            return self.tap(row, (k + offset) % taps, first + (k + offset) // taps)
        if k.facts and offset.high < gcd(k.facts.multiple, channels):
            # The whole tile has one tap, so its threads can share the division.
            return self.tap(row, k // channels, first + k % channels + offset)
        return self.tap(row, (k + offset) // channels, first + (k + offset) % channels)

    def origin(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        """The image, y and x of the first tap of this row's patch."""
        conv = self.conv
        line, x = row // conv.out_width, row % conv.out_width
        image, y = line // conv.out_height, line % conv.out_height
        return image, y * conv.stride[0] - conv.padding[0], x * conv.stride[1] - conv.padding[1]

    def tap(self, row: Expr, tap: Expr, channel: Expr) -> tuple[Ref, Expr]:
        """`channel` counts through all of the groups."""
        conv, (image, y, x) = self.conv, self.origin(row)
        y += tap // conv.kernel[1] * conv.dilation[0]
        x += tap % conv.kernel[1] * conv.dilation[1]
        return pixel(conv, self.tensor, image, y, x, channel), is_inside(conv, y, x)


Operand = Dense | Patches
ProductOrConv = ProductWorkload | Conv2d

A = TypeVar("A", default=Operand)
B = TypeVar("B", default=Dense)


def pixel(conv: Conv2d, tensor: Tensor, image: Index, y: Index, x: Index, channel: Index) -> Ref:
    if conv.layout == "nhwc":
        return tensor.at(image, y, x, channel)
    return tensor.at(image, channel, y, x)


def is_pointwise(conv: Conv2d) -> bool:
    """Whether each output pixel comes from the input pixel in its place, and no other."""
    return (conv.kernel, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))


def is_inside(conv: Conv2d, y: Expr, x: Expr) -> Expr:
    return (y >= 0) & (y < conv.height) & (x >= 0) & (x < conv.width)


@dataclass(frozen=True)
class Result:
    """Where sums go, after the epilogue.

    The tensor is [batch, m, n]; or, as `planes`, [image, n, pixel] with all images' pixels as m.
    With `groups`, a product's batch index is the group, and chooses a range of the n columns.
    """

    tensor: Tensor
    epilogue: Epilogue = PLAIN
    inputs: Mapping[str, Tensor] = field(default_factory=dict, hash=False)  # the epilogue's
    planes: bool = False
    groups: int = 1
    gating: Gating = UNGATED
    tanh_approx: bool = False  # a GPU may compute the activation's sigmoid to 11 bits

    @property
    def type(self) -> Type:
        return self.tensor.type

    @property
    def rows(self) -> Expr:
        shape = self.tensor.shape
        return shape[0] * shape[2] if self.planes else shape[1]

    @property
    def columns(self) -> Expr:
        """The columns of one group."""
        return self.tensor.shape[1 if self.planes else 2] // self.groups

    @property
    def contiguous(self) -> Expr:
        return const(1) if self.planes else self.columns

    @property
    def runs_along_pixels(self) -> bool:
        """Whether neighbours in memory have one channel, and so one element of the bias."""
        return self.planes

    @property
    def matrix(self) -> Dense:
        """As an operand whose k is the columns. Planes have no such form."""
        assert not self.planes
        if self.groups == 1:
            return Dense(self.tensor, k_major=True)
        return _by_group(self.tensor, self.rows, self.groups, self.columns, k_major=True)

    def has(self, row: Expr, column: Expr) -> Expr:
        return (row < self.rows) & (column < self.columns)

    def at(self, batch: Index, row: Expr, column: Index) -> Ref:
        return self._element(self.tensor, batch, row, column)

    def input_at(self, input: Input, batch: Index, row: Expr, column: Expr) -> Ref:
        """What the epilogue reads of that input, for this element of the result."""
        tensor = self.inputs[input.name]
        if isinstance(input, ColumnInput):
            return tensor.at(column + self.columns * (batch if self.groups > 1 else input.half))
        return self._element(tensor.reshape(*self.tensor.shape), batch, row, column)

    def _element(self, tensor: Tensor, batch: Index, row: Expr, column: Index) -> Ref:
        if self.groups > 1:
            batch, column = 0, self.columns * batch + column
        if self.planes:
            pixels = tensor.shape[2]
            return tensor.at(row // pixels, column, row % pixels)
        return tensor.at(batch, row, column)


@dataclass(frozen=True)
class Product(Generic[A, B]):
    """`batch` matrices of m x n. A target wraps the operands in objects that load their tiles."""

    batch: Expr
    m: Expr
    n: Expr
    k: Expr
    a: A
    b: B
    result: Result

    @property
    def gating(self) -> Gating:
        return self.result.gating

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
    return matrix_product(workload, arguments)


def matrix_product(workload: ProductWorkload, arguments: Arguments) -> Product[Any, Dense]:
    a = Dense(arguments["a"], workload.layout[0] == "n")
    b = Dense(arguments["b"], workload.layout[1] == "t", Gating.of(workload))
    batch, m, n = arguments["out"].shape
    k = a.tensor.shape[2 if a.k_major else 1]
    return Product(batch, m, n, k, a, b, result_of(workload, arguments))


def result_of(workload: FusedWorkload, arguments: Arguments) -> Result:
    out, epilogue = arguments["out"], epilogue_of(workload)
    if not isinstance(workload, Conv2d):
        return Result(out, epilogue, arguments.tensors, gating=Gating.of(workload))
    images, pixels = out.shape[0], workload.out_height * workload.out_width
    planes, n = workload.layout == "nchw", workload.out_channels
    shaped = out.reshape(images, n, pixels) if planes else out.reshape(1, images * pixels, n)
    return Result(shaped, epilogue, arguments.tensors, planes, workload.groups)


def pixel_row(conv: Conv2d, image: Expr, y: Expr, x: Expr) -> Expr:
    """An output pixel's row in the convolution's `Result`."""
    return (image * conv.out_height + y) * conv.out_width + x


def _implicit_gemm(conv: Conv2d, arguments: Arguments) -> Product:
    """The groups are the batch, so that no zeros are multiplied."""
    x, w, groups = arguments["x"], arguments["w"], conv.groups
    m = x.shape[0] * (conv.out_height * conv.out_width)
    n, k = const(conv.out_channels // groups), const(conv.terms)
    planes = conv.layout == "nchw"
    b = Dense(w.reshape(groups, n, k), True) if planes else _by_group(w, k, groups, n, False)
    return Product(const(groups), m, n, k, image_matrix(conv, x), b, result_of(conv, arguments))


def image_matrix(conv: Conv2d, x: Tensor) -> Operand:
    if conv.layout == "nchw" or not is_pointwise(conv):
        return Patches(conv, x)
    pixels = x.shape[0] * (conv.height * conv.width)
    return _by_group(x, pixels, conv.groups, const(conv.terms), k_major=True)


def _by_group(tensor: Tensor, outer: Expr, groups: int, inner: Expr, k_major: bool) -> Dense:
    if groups == 1:
        return Dense(tensor.reshape(1, outer, inner), k_major)
    return Dense(tensor.reshape(outer, groups, inner), k_major, interleaved=True)
