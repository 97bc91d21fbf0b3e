"""Draws small models that are hard to fuse: near misses of activations, branches, views and writes.

A model is the text of its `forward`, so that a failure prints it. Every value has the input's
shape, whose sizes are equal, so that a vector may be broadcast along the wrong axis.
"""

import math
import random
import re

import torch
from torch import nn

SIZE = 8

# A number in braces is sometimes drawn a little off. `y` is the current value, `old` an earlier
# one, `source` the last layer's input, and `layer()` a new layer.
CLAMPS = [
    "y = y.relu()",
    "y.relu_()",
    "y = F.relu6(y)",
    "y = y.clamp(min={0})",
    "y.clamp_({0}, {6})",
    "y = F.hardtanh(y, {0}, {6})",
    "y = y.clamp_min({0}).clamp_max({6})",
    "y = F.threshold(y, {0}, {0})",
    "y = F.leaky_relu(y, {0})",
    "y = y.relu() * {1}",
    "y = y.relu() + {0}",
]
CURVES = [
    "y = F.silu(y)",
    "y = F.gelu(y)",
    "y = F.gelu(y, approximate='tanh')",
    "y = F.hardswish(y, inplace=True)",
    "y = F.mish(y)",
    "y = y * torch.sigmoid({1} * y)",
    "y = y / ({1} + torch.exp(-y))",
    "y = y * F.relu6(y + {3}) / {6}",
    "y = F.hardsigmoid(y) * y * {1}",
    f"y = y * {{0.5}} * ({{1}} + torch.erf(y / {{{math.sqrt(2)}}}))",
    "y = {0.5} * y * ({1} + torch.tanh({0.7978845608028654} * (y + {0.044715} * y**3)))",
    "y = {0.5} * y * (torch.tanh(y * {0.7978845608028654} * ({1} + {0.044715} * y * y)) + 1)",
]
SCALES = [
    "y = m.norm(y)",
    "y = y * m.channels",
    "y = m.channels + y",
    "y = y / m.channels",
    "y = m.channels / (y.abs() + 1)",
    "y -= m.channels",
    "y = m.channels - y",
    "y = y * m.rows",
    "y = y + m.rows",
    "y = torch.add(y, m.channels, alpha=2)",
    "y.mul_(-0.5)",
    "y = y / 2 + 3",
    "y = 1 - y",
]
BRANCHES = [
    "y = y + old",
    "y = old + y",
    "y += source",
    "y = y - old",
    "y = y * old",
    "y = torch.add(y, old, alpha=0.5)",
    "y = y + old[:1]",
    "y = y * layer()(source)",
    "y = F.silu(y) * layer()(source)",
    "y = layer()(source) * 2 * y.relu()",
    "y = F.gelu(y) * layer()(old)",
    "y = y + layer()(source)",
    "kept.append(layer()(source))",
    "kept.append(y)",
]
VIEWS_AND_WRITES = [
    "y = y.reshape(-1, 8).clone().view(x.shape)",
    "y = (y.reshape(-1, 4, 2) + m.rows[:4].view(4, 1)).view(x.shape)",
    "y = y.flatten().relu().view(x.shape)",
    "y = y.transpose(1, -1)",
    "y = F.dropout(y, 0.5, False)",
    "y[0].mul_(2)",
    "y[..., :2] = 0",
    "old.mul_(2)",
    "source.neg_()",
]
ENDINGS = ["y = y.abs().log()", "y = 1 / (y.abs() + 1e-6)", "pass", "pass"]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self._rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self._is_convolution = rng.random() < 0.3
        self.example = torch.randn((SIZE,) * (4 if self._is_convolution else 3)) * 4
        self.layers = nn.ModuleList()
        self.norm = (nn.BatchNorm2d if self._is_convolution else nn.BatchNorm1d)(SIZE)
        for each in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            each.data.uniform_(0.5, 2)
        channels = (SIZE, 1, 1) if self._is_convolution else (SIZE,)
        self.channels = nn.Parameter(torch.rand(channels) + 0.5)
        self.rows = nn.Parameter(torch.rand(SIZE, 1) + 0.5)
        self._steps = self._draw_steps()
        self.text = self._text(is_noisy=False)
        self.formula = _function(self.text)

    def forward(self, x):
        return self.formula(self, x)

    def with_rounding_errors(self, x):
        """Its results, with random errors in each step as large as another kernel's may be."""
        return _function(self._text(is_noisy=True))(self, x)

    def _draw_steps(self):
        """Each line, and whether its error depends on the largest values rather than on each."""
        rng, steps = self._rng, []
        for _ in range(rng.randint(1, 3)):
            steps += [("source = y", False), (self._filled("y = layer()(y)"), True)]
            for _ in range(rng.randint(1, 4)):
                kind = rng.choice([CLAMPS, CURVES, SCALES, BRANCHES, VIEWS_AND_WRITES])
                steps.append(
                    (self._filled(rng.choice(kind)), kind not in (CLAMPS, VIEWS_AND_WRITES))
                )
            steps.append(("kept.append(y)" if rng.random() < 0.3 else "pass", False))
            steps.append(("old = y.clone()" if rng.random() < 0.5 else "pass", False))
        return [*steps, (rng.choice(ENDINGS), False)]

    def _filled(self, line):
        wrong = self._rng.randrange(2 * line.count("{") or 1)  # at most one number is off
        numbers = iter(range(line.count("{")))

        def number(match):
            exact = float(match[1])
            return repr((exact * 1.002 or 1e-6) if next(numbers) == wrong else exact)

        return re.sub(r"layer\(\)", self._new_layer, re.sub(r"\{(.*?)\}", number, line))

    def _new_layer(self, _):
        bias = self._rng.random() < 0.7
        if self._is_convolution:
            self.layers.append(nn.Conv2d(SIZE, SIZE, 1, bias=bias))
        else:
            self.layers.append(nn.Linear(SIZE, SIZE, bias=bias))
        return f"m.layers[{len(self.layers) - 1}]"

    def _text(self, is_noisy):
        lines = ["y, old, kept = x, x.sin(), []"]
        for line, is_absolute in self._steps:
            if is_noisy:
                line = re.sub(r"(m\.layers\[\d+\])\((\w+)\)", r"disturbed(\1(\2), True)", line)
                line += f"; disturbed(y, {is_absolute})"
            lines += [line] if line != "pass" else []
        return "\n    ".join(["def forward(m, x):", *lines, "return y, x.clone(), *kept"])


def _disturbed(values, is_absolute):
    size = values.abs().nan_to_num(0, 0, 0)
    return values.add_(1e-6 * torch.randn_like(values) * (size.max() + 1 if is_absolute else size))


def _function(text):
    names = {"torch": torch, "F": nn.functional, "disturbed": _disturbed}
    exec(text, names)
    return names["forward"]
