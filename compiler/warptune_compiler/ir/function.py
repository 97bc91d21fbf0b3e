"""A function as a template writes it, and the program that it is split into."""

from __future__ import annotations

from dataclasses import dataclass

from warptune.internal.plan import Launch, Scratch
from warptune_compiler.ir.expr import Var
from warptune_compiler.ir.memory import Buffer, TensorMap
from warptune_compiler.ir.stmt import Block, Region

Parameter = Buffer | Var | TensorMap


@dataclass(frozen=True)
class Function:
    """Launch regions, and the workspace that carries results between them."""

    name: str
    sizes: tuple[Var, ...]
    tensors: tuple[Buffer, ...]
    workspace: tuple[Buffer, ...]
    body: Block
    launch_key: Var  # a random 64-bit number that the launcher draws for each launch


@dataclass(frozen=True)
class Kernel:
    """A region with its parameters, and the launch that the host will make for it."""

    parameters: tuple[Parameter, ...]
    region: Region
    launch: Launch

    @property
    def name(self) -> str:
        return self.region.name


@dataclass(frozen=True)
class Program:
    """Kernels, in the order of their launches."""

    name: str
    kernels: tuple[Kernel, ...]
    workspace: tuple[Scratch, ...]
