import numpy as np
import onnx
import pytest
from onnx import numpy_helper


@pytest.fixture
def graph(tmp_path):
    """Saves a model, in ONNX's text form. A weight is given as its shape, or as an array."""

    rng = np.random.default_rng(0)

    def save(inputs, body, outputs="y", opset=20, **weights):
        results = ", ".join(f"float[] {name}" for name in outputs.split())
        header = f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1, "own" : 1]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({results}) {{ {body} }}")
        for name, value in weights.items():
            array = rng.uniform(0.5, 1, value) if isinstance(value, tuple) else np.asarray(value)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save
