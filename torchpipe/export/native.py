"""Export to PyTorch's own formats: ``torch.export`` programs and TorchScript."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from torchpipe.export.comparison import ExportError, check_outputs, explained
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
    with exporting(module, sample, dynamic) as model:
        shapes = torch.export.ShapesCollection()
        for tensor, own in zip(model.example, model.axes):
            shapes[tensor] = dict.fromkeys(own, torch.export.Dim.DYNAMIC)
        with explained(
            "torch.export could not capture this model; its reason is above. If it is a size, set dynamic=False. "
            "If it is a branch on the data, write it with torch.where or torch.cond."
            + " Export a quantization-aware model before convert."
            * model.quantized
        ):
            exported = torch.export.export(model.module, *model.bind(model.example), dynamic_shapes=shapes)
        exported.example_inputs = None  # keep the user's data out of the file
        return _write(model, exported, path, tolerance)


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
    with exporting(module, sample, dynamic) as model:
        try:
            compiled = _scripted(model, 'Try method="trace".') if method == "script" else _traced(model)
        except DependsOnData as error:
            if method == "trace":
                error.add_note('Or pass method="script".')
                raise
            compiled = _scripted(model, str(error))
        return _write(model, compiled, path, tolerance)


def _write(model: ModelCopy, exported: Any, path: PathLike, tolerance: float | None) -> Path:
    """Save a program or a scripted module, and keep the file only if what loads from it passes the check."""
    library: Any = torch.export if isinstance(exported, torch.export.ExportedProgram) else torch.jit
    with atomic(path) as temporary, open(temporary, "w+b") as file:
        library.save(exported, file)
        file.seek(0)
        loaded = library.load(file).module() if library is torch.export else library.load(file)
        check_outputs(model, lambda inputs: model.call(inputs, loaded), tolerance)
    return Path(path).expanduser()


def _traced(model: ModelCopy) -> Any:
    args, kwargs = model.bind(model.example)
    example = {"example_kwarg_inputs": kwargs} if kwargs else {"example_inputs": args}
    with (
        forbid_data_reads(model.example, "Write it with tensor operations, such as torch.where."),
        explained('torch could not trace this model; its reason is above. Try method="script".'),
    ):
        return torch.jit.trace(model.module, **example, strict=False, check_trace=False)


def _scripted(model: ModelCopy, repair: str) -> Any:
    try:
        return torch.jit.script(model.module)
    except Exception as error:  # an OSError too, if the source is missing
        raise ExportError(f"torch could not script this model; its reason is above. {repair}") from error
