"""A finished model at work: labelling a file, ONNX, and what each form of a model costs."""
