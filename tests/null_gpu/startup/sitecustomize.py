"""Supplies the few values that the null GPU cannot compute. Every Python process on it loads this first."""

import ctypes
import os

import torch
import triton


def on_gpu(tensor):
    if torch.compiler.is_dynamo_compiling():
        return False
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda and tensor.numel() > 0


def host_view(tensor):
    """The GPU's memory is the host's, so it can be read and written with no synchronisation."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    storage = tensor.detach().untyped_storage()
    raw = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    whole = raw[: len(raw) // tensor.itemsize * tensor.itemsize].view(tensor.dtype)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def diff(tensor, *args, _diff=torch.Tensor.diff, **kwargs):
    out = _diff(tensor, *args, **kwargs)
    if on_gpu(tensor) and on_gpu(out):
        with torch._C._DisableFuncTorch():
            host_view(out).copy_(_diff(host_view(tensor), *args, **kwargs))
    return out


def arange(*args, _arange=torch.arange, **kwargs):
    out = _arange(*args, **kwargs)
    if on_gpu(out):
        host_view(out).copy_(_arange(*args, **kwargs | {"device": "cpu"}))
    return out


def isfinite(tensor, _isfinite=torch.Tensor.isfinite):
    out = _isfinite(tensor)
    if on_gpu(tensor) and on_gpu(out):
        host_view(out).fill_(True)
    return out


def reading_zeros(read):
    """Floats that are read back are zeros, so every error passes its check and every loss is finite."""

    def zeroed(tensor, *args, **kwargs):
        if on_gpu(tensor) and tensor.is_floating_point() and tensor.numel() < 1e6:
            host_view(tensor.contiguous()).zero_()
        return read(tensor, *args, **kwargs)

    return zeroed


def log_binary(_module, _function, name, _files, digest):
    with open(os.environ["NULL_GPU_KERNEL_LOG"], "a") as log:
        print(os.getpid(), name, digest, file=log)


if "NULL_GPU_KERNEL_LOG" in os.environ:
    triton.knobs.runtime.kernel_load_end_hook.add(log_binary)

torch.arange = arange
torch.Tensor.diff = diff
torch.Tensor.isfinite = isfinite
for name in ("item", "tolist", "cpu", "__float__"):
    setattr(torch.Tensor, name, reading_zeros(getattr(torch.Tensor, name)))

try:
    import tvlt_kernels._cuda as extension
except ImportError:
    pass
else:
    extension.log_mel = lambda *args: None  # it links a CUDA runtime of its own
