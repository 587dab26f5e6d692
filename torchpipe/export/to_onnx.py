"""ONNX files."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.export.branches import refusing_data_reads
from torchpipe.export.checking import ExportError, check
from torchpipe.export.subject import Dynamic, Subject, exporting
from torchpipe.storage.files import PathLike, atomic
from torchpipe.utils import nested
from torchpipe.utils.errors import require, whole_number

# Asked for an older one, the torch.export-based exporter may write this one instead and raise nothing.
_FIRST_MODERN_OPSET = 18
_WITHOUT_BRANCHES = f"Write it with torch.where, or with torch.cond and opset={_FIRST_MODERN_OPSET}."


def onnx(
    module: nn.Module,
    sample: Any,
    path: PathLike,
    *,
    dynamic: Dynamic = True,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int = 18,
    fold_batch_norm: bool = True,
    tolerance: float | None = None,
) -> Path:
    """Write an ONNX file, check it against the module with onnxruntime, and return its path. Needs the extra ``onnx``.

    A model from ``torch.ao.quantization.prepare_qat``, converted or not, gives quantized (QDQ) ONNX.

    Args:
        module: The model.
        sample: One batch of inputs: a tensor, a tuple or a mapping. Whatever is not a tensor becomes a constant.
        path: The file. Weights over 2 GB go beside it, in ``<path>.data``.
        dynamic: The dimensions that may vary. True is the batch, which is dimension 0, and False is none.
            ``{0: "batch", 1: "tokens"}`` holds for every input that has them; ``{"mask": {0: "batch"}}`` is per input.
        input_names: A name for each input tensor, in the order of the sample. The default is a mapping's keys, else
            ``input``, or ``input_0``, ``input_1`` and so on.
        output_names: The same for the outputs.
        opset: The file has this opset, or the export fails.
        fold_batch_norm: Whether a batch norm is merged into the convolution before it.
        tolerance: How far an output may be off, as a share of its largest value. The default is 1e-4, or 0.05 for a
            quantized model.

    Raises:
        ExportError: The model cannot be exported as asked, or the file gives other results.
    """
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "onnx", "Exporting to ONNX")
    opset, target = whole_number("opset", opset), Path(path).expanduser()
    with exporting():
        subject = Subject(module, sample)
        subject.input_names = _names("input_names", input_names, subject.input_names, [])
        subject.output_names = _names("output_names", output_names, subject.output_names, subject.input_names)
        axes = subject.axes(dynamic)
        # A large model refers to its weights by file name, so it is written under its own name in another folder.
        with (
            atomic(target) as temporary,
            tempfile.TemporaryDirectory(dir=target.parent, prefix=temporary.stem) as place,
        ):
            written = Path(place, target.name)
            _write(subject, axes, written, opset, fold_batch_norm)
            check(subject, _runner(subject, written), axes, tolerance)
            os.replace(written, temporary)
            for weights in Path(place).iterdir():
                with atomic(target.with_name(weights.name)) as beside:
                    os.replace(weights, beside)
    return target


def _names(argument: str, given: Sequence[str] | None, found: list[str], taken: list[str]) -> list[str]:
    names = [f"output_{name}" if name in taken else name for name in found] if given is None else given
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != len(found) or len({*names, *taken}) != len(names) + len(taken):
        raise ValueError(f"{argument} must give a name of its own to each of {found}, not {names}.")
    return names


def _flattened(subject: Subject) -> nn.Module:
    """The module with tensors in and tensors out, which is all that ONNX knows."""

    class Flat(nn.Module):
        # With *inputs, torch 2.9 loses the names in its shape guards.
        def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            args, kwargs = subject.bind(inputs)
            return tuple(nested.tensors(subject.module(*args, **kwargs)))

    flat = Flat()
    # Sharing these tables, where a child would add a prefix, keeps the state dict's names in the file.
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(flat)[table] = getattr(subject.module, table)
    return flat.eval()


def _write(subject: Subject, axes: list[dict[int, str]], path: Path, opset: int, fold: bool) -> None:
    flat, example = _flattened(subject), (tuple(subject.example(axes)),)
    shared: Any = {"input_names": subject.input_names, "output_names": subject.output_names, "opset_version": opset}
    try:
        # Only the older, tracing exporter knows eager quantization.
        if subject.quantized or opset < _FIRST_MODERN_OPSET:
            named = dict(zip(subject.input_names, axes))
            with refusing_data_reads(example[0], _WITHOUT_BRANCHES):
                torch.onnx.export(
                    flat, example, path, dynamo=False, dynamic_axes=named, do_constant_folding=fold, **shared
                )
        else:
            shapes = (tuple(own or None for own in axes),)
            made: Any = torch.onnx.export(flat, example, dynamic_shapes=shapes, optimize=fold, verbose=False, **shared)
            if not fold:
                optimizer = require("onnxscript.optimizer", "onnx", "Exporting to ONNX")
                optimizer.fold_constants(made.model)
                optimizer.remove_unused_nodes(made.model)
            made.save(path)
    except (OSError, ExportError):
        raise
    except Exception as error:
        raise ExportError(
            f"torch could not export this model to ONNX opset {opset}; its reason is above. Try another opset= "
            f"(those below {_FIRST_MODERN_OPSET} use torch's older exporter, which traces), or dynamic=False. "
            f"If the reason is a branch on the data: {_WITHOUT_BRANCHES}"
        ) from error
    stored = require("onnx", "onnx", "Exporting to ONNX").load(path, format="protobuf", load_external_data=False)
    for entry in stored.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version != opset:
            raise ExportError(f"torch wrote opset {entry.version} when asked for {opset}. Pass opset={entry.version}.")


def _runner(subject: Subject, path: Path) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    runtime = require("onnxruntime", "onnx", "Exporting to ONNX")
    options = runtime.SessionOptions()
    # The check is of the file. The runtime's integer kernels round in their own way.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # what it would print, it also raises
    try:
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(
            f"onnxruntime cannot load the exported model: {error}\nTry an older opset=, or a float32 model."
        ) from error
    used = {entry.name for entry in session.get_inputs()}  # the tracing exporter drops inputs that nothing reads

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(subject.input_names, inputs) if name in used}
        return [torch.tensor(array) for array in session.run(subject.output_names, feed)]

    return run
