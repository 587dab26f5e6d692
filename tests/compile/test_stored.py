"""A compiled run that each release stored, interrupted inside a window."""

import contextlib

import pytest
import torch

import torchpipe as tp
from tests.stored.loops import copy_of, run_compiled


@pytest.mark.parametrize("compile", [True, False])
def test_it_resumes(release, compile, tmp_path, compiled):
    # After the first round only the checkpoint can know that this Step gave up.
    gave_up = pytest.warns(tp.TorchpipeWarning, match="in 'valid' runs eagerly: it has needed more than 16 graphs")
    with gave_up if compile else contextlib.nullcontext():
        values, batches = run_compiled(copy_of(release / "compiled", tmp_path), compile, phase=1)
    assert bool(compiled) == compile
    expected, all_batches = run_compiled(tmp_path / "unbroken", False)
    assert batches == all_batches[all_batches.index(("train", 1, 2)) + 1 :]
    torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-4)
