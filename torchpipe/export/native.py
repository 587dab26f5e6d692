"""Export to PyTorch's own formats: ``torch.export`` programs and TorchScript."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from torchpipe.export.comparison import ExportError, check_outputs
from torchpipe.export.data_dependence import DependsOnData, forbid_data_reads
from torchpipe.export.model_copy import Dynamic, ModelCopy, exporting
from torchpipe.storage.files import PathLike, atomic
from torchpipe.utils.errors import one_of


def program(
    module: nn.Module, sample: Any, path: PathLike, *, dynamic: Dynamic = True, tolerance: float | None = None
) -> Path:
    """Write a ``torch.export`` program, check it against the module, and return its path, which should end in ``.pt2``.

    ``torch.export.load(path).module()`` loads it. The arguments are those of :func:`onnx`.
    """
    with exporting():
        model = ModelCopy(module, sample)
        axes = model.axes(dynamic)
        example = model.example(axes)
        shapes = torch.export.ShapesCollection()
        for tensor, own in zip(example, axes):
            shapes[tensor] = dict.fromkeys(own, torch.export.Dim.DYNAMIC)
        try:
            exported = torch.export.export(model.module, *model.bind(example), dynamic_shapes=shapes)
        except Exception as error:
            raise ExportError(
                "torch.export could not capture this model; its reason is above. If it is a size, set dynamic=False. "
                "If it is a branch on the data, write it with torch.where or torch.cond."
            ) from error
        exported.example_inputs = None  # keep the user's data out of the file
        with atomic(path) as temporary, open(temporary, "w+b") as file:
            torch.export.save(exported, file)
            file.seek(0)
            loaded = torch.export.load(file).module()
            check_outputs(model, lambda inputs: model.call(inputs, loaded), axes, tolerance)
    return Path(path).expanduser()


def torchscript(
    module: nn.Module,
    sample: Any,
    path: PathLike,
    *,
    method: Literal["auto", "trace", "script"] = "auto",
    dynamic: Dynamic = True,
    tolerance: float | None = None,
) -> Path:
    """Write a TorchScript file, check it against the module, and return its path. ``torch.jit.load`` loads it.

    ``method`` is ``"trace"``, which records one run, or ``"script"``, which compiles the source with its branches and
    loops. ``"trace"`` refuses a model that branches on its data. ``"auto"`` scripts such a model and traces any other.
    The file is checked at several sizes of the ``dynamic`` dimensions. The other arguments are as in :func:`onnx`.

    PyTorch has deprecated TorchScript.
    """
    one_of("method", method, "auto", "trace", "script")
    with exporting():
        model = ModelCopy(module, sample)
        axes = model.axes(dynamic)
        try:
            compiled = _scripted(model, 'Try method="trace".') if method == "script" else _traced(model, axes)
        except DependsOnData as error:
            if method == "trace":
                error.add_note('Or pass method="script".')
                raise
            compiled = _scripted(model, str(error))
        with atomic(path) as temporary, open(temporary, "w+b") as file:
            torch.jit.save(compiled, file)
            file.seek(0)
            loaded = torch.jit.load(file)
            check_outputs(model, lambda inputs: model.call(inputs, loaded), axes, tolerance)
    return Path(path).expanduser()


def _traced(model: ModelCopy, axes: list[dict[int, str]]) -> Any:
    inputs = model.example(axes)
    args, kwargs = model.bind(inputs)
    example = {"example_kwarg_inputs": kwargs} if kwargs else {"example_inputs": args}
    with forbid_data_reads(inputs, "Write it with tensor operations, such as torch.where."):
        try:
            return torch.jit.trace(model.module, **example, strict=False, check_trace=False)
        except Exception as error:
            raise ExportError('torch could not trace this model; its reason is above. Try method="script".') from error


def _scripted(model: ModelCopy, repair: str) -> Any:
    try:
        return torch.jit.script(model.module)
    except Exception as error:
        raise ExportError(f"torch could not script this model; its reason is above. {repair}") from error
