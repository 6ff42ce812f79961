"""Calls the CUDA log-Mel in csrc/."""

import importlib
import importlib.util

import torch
from torch import Tensor

from ..mel import BANDS, count_mel_frames, kernel_tables
from .launch import is_traced
from .registration import RegisteredOp

EXTENSION = "tvlt_kernels._cuda"


def has_cuda_extension() -> bool:
    return importlib.util.find_spec(EXTENSION) is not None


@RegisteredOp
def log_mel(waveforms: Tensor, lengths: Tensor, reflects: bool) -> Tensor:
    clips, samples = waveforms.shape
    mel = waveforms.new_empty((clips, count_mel_frames(samples), BANDS), dtype=torch.float32)
    if is_traced(waveforms):
        return mel
    if not waveforms.is_cuda or lengths.device != waveforms.device:
        raise ValueError("log_mel: the CUDA kernel needs waveforms and lengths on one GPU")
    extension = importlib.import_module(EXTENSION)
    waveforms = waveforms.float().contiguous()
    lengths = lengths.int().contiguous()
    workspace = mel.new_empty((clips, extension.WORKSPACE_FLOATS_PER_CLIP))
    tables = [table.data_ptr() for table in kernel_tables(waveforms.device)]
    stream = torch._C._cuda_getCurrentRawStream(waveforms.device.index)  # without building a Stream object
    with torch.cuda.device_of(waveforms):
        extension.log_mel(
            waveforms.data_ptr(), lengths.data_ptr(), clips, samples, reflects, workspace.data_ptr(), mel.data_ptr(),
            tables, waveforms.device.index, stream,
        )  # fmt: skip
    return mel
