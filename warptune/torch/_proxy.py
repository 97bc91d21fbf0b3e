"""A proxy of a module: a second object with the very same attributes, and another `forward`.

The two share one `__dict__`, so parameters, hooks and attributes are common to both, whenever they
are set. The original runs as it always did.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

from torch.nn import Module

Forward = Callable[..., Any]


@dataclass
class Link:
    """What a proxy has of its own."""

    original: Module
    children: Mapping[Module, Module]  # the proxies of those that have one
    forward: Forward | None  # if it is not the class's
    owner: object


class _Children(dict[str, Any]):
    """The original's children as they now are, each as its proxy if it has one.

    It is a real dict, as Dynamo requires. Changes go to the original.
    """

    def __init__(self, link: Link) -> None:
        self._originals = link.original._modules
        super().__init__((name, link.children.get(x, x)) for name, x in self._originals.items())

    def __setitem__(self, name: str, child: Any) -> None:
        self._originals[name] = original_of(child)

    def __delitem__(self, name: str) -> None:
        del self._originals[name]

    def clear(self) -> None:
        self._originals.clear()


class _Proxy:
    """Each proxy is the one instance of a class that derives from this and from its original's."""

    _warptune: ClassVar[Link]

    def __init_subclass__(cls) -> None:
        """Hides the new class from the original's, which may register or change its subclasses."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return type(cls._warptune.original)(*arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain module, and loads without warptune."""
        return self._warptune.original.__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._warptune.original, name)
        return self._warptune.children.get(value, value) if isinstance(value, Module) else value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._warptune.original)

    @property
    def _modules(self) -> _Children:
        return _Children(self._warptune)

    @_modules.setter
    def _modules(self, children: Mapping[str, Any]) -> None:
        vars(self)["_modules"] = {name: original_of(each) for name, each in children.items()}

    @property
    def forward(self) -> Any:
        if self._warptune.forward is not None:  # PyTorch 2.11 cannot trace a method's truth
            return self._warptune.forward
        return vars(self).get("forward") or super().forward  # type: ignore[misc]

    @forward.setter
    def forward(self, forward: Forward) -> None:
        self._warptune.forward = forward


def make_proxy(module: Module, forwards: Mapping[Module, Forward], owner: object) -> Module:
    """Of `module`, in which the proxies of these modules, at any depth, run these functions."""
    leading = [
        child for child in module.children() if any(each in forwards for each in child.modules())
    ]
    link = Link(module, {each: make_proxy(each, forwards, None) for each in leading}, None, owner)
    kind: Any = type(module)
    names = {"_warptune": link, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    proxy: Module = object.__new__(type(kind)(kind.__name__, (_Proxy, kind), names))
    object.__setattr__(proxy, "__dict__", vars(module))
    if module in forwards:
        link.forward = MethodType(_like_method(module.forward, forwards[module]), proxy)
    return proxy


def _like_method(method: Forward, function: Forward) -> Forward:
    """`generate` and `torch.export` read the signature of `forward`."""

    def forward(_: Module, /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    signature = inspect.signature(method)
    first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [first, *signature.parameters.values()]
    forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return forward


def original_of(module: Any) -> Any:
    return module._warptune.original if issubclass(type(module), _Proxy) else module


def owner_of(module: Any) -> object:
    """What `make_proxy` was given, or None."""
    return module._warptune.owner if issubclass(type(module), _Proxy) else None
