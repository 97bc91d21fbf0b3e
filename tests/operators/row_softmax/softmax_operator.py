"""A row softmax, as an operator from outside warptune."""

from typing import Literal

import numpy as np

from warptune.operators.fields import Dimension
from warptune.operators.workload import RangeRule
from warptune.workloads import TensorSpec, Workload


class Softmax(Workload):
    op: Literal["softmax"] = "softmax"
    rows: Dimension
    columns: Dimension

    @property
    def inputs(self):
        return (TensorSpec("x", self.dtype, self._axes("rows", "columns")),)

    @property
    def output(self):
        return self.inputs[0]._replace(name="out")

    @property
    def flops(self):
        return 4 * self._elements(self.output)

    @property
    def range_rules(self):
        return {"rows": RangeRule(), "columns": RangeRule()}

    @property
    def independent_dimensions(self):
        return ("rows",)  # with fewer columns, every value of a row changes

    def reference(self, tensors):
        x = tensors["x"].astype(np.float64)
        powers = np.exp(x - x.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def describe(self):
        return f"softmax {self.rows}x{self.columns} {self.dtype}"
