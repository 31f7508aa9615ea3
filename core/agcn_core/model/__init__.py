"""An exported model: its directory and its ONNX session."""
