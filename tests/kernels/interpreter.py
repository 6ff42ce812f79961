"""Teaches Triton's interpreter what it lacks to run our kernels as a GPU would: bfloat16, and TMA's reduce-add.

It also checks every access to memory, as compute-sanitizer does on a GPU.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def widened(handle):
    """The interpreter keeps bfloat16 as its bits."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def check_accesses():
    """Each load, store or atomic must lie wholly within one of the launch's tensors."""
    extents = []
    start_launch = GridExecutor._init_args_hst

    def note_extents(executor, arguments, constants):
        extents.clear()
        for tensor in arguments:
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                extents.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize))
        return start_launch(executor, arguments, constants)

    def checked(access, pointers_at, mask_at):
        def run(*arguments, **options):
            pointers = arguments[pointers_at].data
            mask = arguments[mask_at]
            used = pointers[np.broadcast_to(mask.data if isinstance(mask, TensorHandle) else mask, pointers.shape)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(first <= low and high <= last for first, last in extents), "an access is out of bounds"
            return access(*arguments, **options)

        return run

    GridExecutor._init_args_hst = note_extents
    InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 1, 2)
    InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 1, 3)
    InterpreterBuilder.create_atomic_rmw = checked(InterpreterBuilder.create_atomic_rmw, 2, 4)


def skip_idle_work():
    """This more than halves the interpreter's time, and changes no result."""
    patched = set()
    patch_language = interpreter._patch_lang
    launch = GridExecutor.__call__

    def patch_once_a_launch(function):
        """It swaps the language's functions for its own again on every call of a device function."""
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch_language(function)

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang = patch_once_a_launch
    GridExecutor.__call__ = launch_afresh
    # It works out whether each integer operation overflows, and outside debug mode ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def install():
    check_accesses()
    skip_idle_work()
    cast = InterpreterBuilder.cast_impl
    dot = InterpreterBuilder.create_dot

    def cast_to_nearest(builder, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(source), dtype)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def descriptor_reduce(builder, kind, descriptor, value, indices):
        assert kind == ir.DESCRIPTOR_REDUCE_KIND.ADD
        pointers, mask = descriptor.materialize_pointers(indices)
        mask = mask if isinstance(mask, TensorHandle) else TensorHandle(mask, tl.int1)
        builder.create_atomic_rmw(ir.ATOMIC_OP.FADD, pointers, value, mask, ir.MEM_SEMANTIC.RELAXED, None)

    InterpreterBuilder.cast_impl = cast_to_nearest
    InterpreterBuilder.create_dot = lambda builder, a, b, *others: dot(builder, widened(a), widened(b), *others)
    InterpreterBuilder.create_descriptor_reduce = descriptor_reduce
