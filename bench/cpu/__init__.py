"""Inference on a CPU, against OpenVINO and ONNX Runtime. See docs/cpu.md."""
