"""Uses a finished model: `predict`, the ONNX export, and the speed and score of each form."""
