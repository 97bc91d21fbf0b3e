"""`warptune optimize`: from an ONNX model to a rewritten graph and its library of operators."""

import os

# ONNX Runtime reads this when it is imported. The sessions that are opened here are not the user's.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
