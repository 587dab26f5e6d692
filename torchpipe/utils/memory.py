"""Recognising that a device has run out of memory."""

import gc
import traceback

import torch

# The CPU's allocator and CUDA's libraries raise plain RuntimeErrors.
_SIGNS = ("out of memory", "can't allocate memory", "STATUS_ALLOC_FAILED", "CUDNN_STATUS_NOT_SUPPORTED")


def is_out_of_memory(error: BaseException) -> bool:
    is_named = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return is_named or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS))


def release_after(error: BaseException) -> None:
    """Free what a failed attempt holds. Its traceback has the activations."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = None
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
