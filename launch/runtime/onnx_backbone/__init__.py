"""Any image model in an ONNX file, as a frozen backbone. Its modules need the "onnx" extra."""
