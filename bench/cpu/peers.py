"""OpenVINO and ONNX Runtime in int8. Each model is converted and quantised once, and its files are kept."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each turns a library's telemetry off, and must be set before it is imported.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")

Inputs = tuple[Tensor, ...]
Runner = Callable[[Inputs], Tensor]


class PlainEncoder(nn.Module):
    """A Tvlt's `embed` in the plain layers that converters know. Like ours, its last block computes [CLS] alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor, mel: Tensor) -> Tensor:
        """From [frames, 3, 224, 224] in [-1, 1] and [1, 1, Mel frames, 128]."""
        audio = _tokens(self.model.audio_embedding, mel)
        video = _tokens(self.model.video_embedding, frames)
        x = torch.cat([self.model.cls_token[None], audio, video])[None]
        *blocks, last = self.model.encoder.blocks
        for block in blocks:
            q, k, v = block.qkv(block.attention_norm(x)).unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
            x = _after_attention(block, x, F.scaled_dot_product_attention(q, k, v))
        q, k, v = last.qkv(last.attention_norm(x)).unflatten(2, (3, last.heads, -1)).permute(2, 0, 3, 1, 4)
        x = _after_attention(last, x[:, :1], F.scaled_dot_product_attention(q[:, :, :1], k, v))
        return self.model.encoder.norm(x)[:, 0]


def _tokens(embedding: nn.Module, pictures: Tensor) -> Tensor:
    patches = F.conv2d(pictures, embedding.weight, embedding.bias, embedding.weight.shape[2:])
    tokens = patches.permute(0, 2, 3, 1).flatten(0, 2)
    return tokens + embedding.positions(len(tokens), embedding.positions.grid)


def _after_attention(block: nn.Module, x: Tensor, attended: Tensor) -> Tensor:
    x = x + block.projection(attended.transpose(1, 2).flatten(2))
    return x + block.down(F.gelu(block.up(block.mlp_norm(x))))


def openvino_runners(model: nn.Module, calibration: Sequence[Inputs], stem: Path, threads: int) -> dict[str, Runner]:
    """NNCF's recipe for transformers, for one fixed shape. Whatever it leaves in floats runs in bf16 or float32."""
    import openvino

    path = stem.with_suffix(".int8.xml")
    if not path.exists():
        import nncf

        shapes = [list(tensor.shape) for tensor in calibration[0]]
        converted = openvino.convert_model(model, example_input=calibration[0], input=shapes)
        dataset = nncf.Dataset(calibration, lambda inputs: [tensor.numpy() for tensor in inputs])
        quantized = nncf.quantize(
            converted, dataset, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
        )
        openvino.save_model(quantized, path, compress_to_fp16=False)

    def runner(floats: str) -> Runner:
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": floats}
        settings["ENABLE_CPU_PINNING"] = False  # it would also pin the thread that the other contenders run on
        request = core.compile_model(path, "CPU", settings).create_infer_request()
        return lambda inputs: torch.from_numpy(request.infer([each.numpy() for each in inputs], share_inputs=True)[0])

    core = openvino.Core()
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {f"OpenVINO int8, {floats}": runner(floats) for floats in (["bf16", "f32"] if has_bf16 else ["f32"])}


def onnx_runtime_runners(model: nn.Module, example: Inputs, stem: Path, threads: int) -> dict[str, Runner]:
    """Dynamic quantisation, which ONNX Runtime recommends for transformers."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    onnxruntime.disable_telemetry_events()
    path = stem.with_suffix(".int8.onnx")
    if not path.exists():
        floats = stem.with_suffix(".onnx")
        torch.onnx.export(model, example, floats, dynamo=False, opset_version=20)
        quantize_dynamic(floats, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
        floats.unlink()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, while another is timed
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(inputs: Inputs) -> Tensor:
        return torch.from_numpy(session.run(None, {n: each.numpy() for n, each in zip(names, inputs, strict=True)})[0])

    return {"ONNX Runtime int8": run}
