"""Export to ONNX."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.export.comparison import ExportError, check_outputs, explained
from torchpipe.export.data_dependence import forbid_data_reads
from torchpipe.export.model_copy import Dynamic, ModelCopy, exporting
from torchpipe.export.torch_private import share_contents
from torchpipe.storage.files import PathLike, atomic
from torchpipe.utils import nested
from torchpipe.utils.errors import require, whole_number

# Asked for an older opset, the exporter based on torch.export may silently write this opset instead.
_FIRST_DYNAMO_OPSET = 18
_BRANCH_REPAIR = f"Write it with torch.where, or with torch.cond and opset={_FIRST_DYNAMO_OPSET}."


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
        sample: One batch of inputs: a tensor, a tuple or a mapping. Values other than tensors become constants.
        path: The file. Weights over 2 GB go beside it, in ``<path>.data``.
        dynamic: The dimensions that may vary. True is the batch, which is dimension 0, and False is none.
            ``{0: "batch", 1: "tokens"}`` applies to every input; ``{"mask": {0: "batch"}}`` is per input.
        input_names: A name for each input tensor, in the order of the sample. The default is a mapping's keys, else
            ``input``, or ``input_0``, ``input_1`` and so on.
        output_names: A name for each output tensor, with defaults chosen in the same way.
        opset: The file has this opset, or the export fails.
        fold_batch_norm: Whether a batch norm is merged into the convolution before it.
        tolerance: The error allowed in an output, relative to its largest value. The default is 1e-4, or 0.05 for a
            quantized model.

    Raises:
        ExportError: The model cannot be exported as requested, or the file gives different outputs.

    All exporters work on a copy, on the CPU and in eval mode, without DataParallel, DDP or ``torch.compile``, and with
    pruning masks applied. Under ``torchrun``, call them on one rank. A mapping's ``labels`` are no input. The check
    uses the sample, half its values, and other sizes of each dynamic dimension at which the module itself works.
    Integer outputs must be equal. After a failure, an older file at ``path`` stays.

    From opset 18, torch's exporter built on ``torch.export`` is used, which needs ``torch.cond`` for a branch on the
    data. Below 18, and for a quantized model, its older tracing one is used. Where one fails, try the other. A trace is
    refused if Python reads a tensor that depends on the inputs: in an ``if``, with ``item()``, or as the length of a
    masked selection. Branches on sizes and weights are traced. So are an ``assert`` and an ``if`` that only raises,
    warns or prints, but the file does not hold those checks.

    A Hugging Face decoder exports its logits without its cache. For :func:`program` and :func:`torchscript`, set
    ``model.config.use_cache = False`` first.

    Before ``convert``, a quantized model has the scales that training left, its fused batch norms are always folded,
    and its weights are floats in front of ``QuantizeLinear``. The check turns onnxruntime's graph optimisations off;
    its integer kernels may round an output differently, by a step or two of its scale.
    """
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "onnx", "Exporting to ONNX")
    opset, target = whole_number("opset", opset), Path(path).expanduser()
    with exporting(module, sample) as model:
        model.input_names = _checked_names("input_names", input_names, model.input_names, [])
        model.output_names = _checked_names("output_names", output_names, model.onnx_output_names(), model.input_names)
        model.let_vary(dynamic)
        # A large model refers to its weights file by name, so write under the final name, in a temporary folder.
        with with_files_beside(path) as folder:
            _write(model, folder / target.name, opset, fold_batch_norm)
            check_outputs(model, _onnxruntime_function(model, folder / target.name), tolerance)
    return target


@contextlib.contextmanager
def with_files_beside(path: PathLike) -> Iterator[Path]:
    """Yield a temporary folder. After the block its files move to the folder of ``path``, and that file comes last."""
    with atomic(path) as last, tempfile.TemporaryDirectory(dir=last.parent, prefix=last.stem) as folder:
        yield Path(folder)
        os.replace(Path(folder, Path(path).name), last)
        for file in list(Path(folder).iterdir()):
            with atomic(last.with_name(file.name)) as temporary:
                os.replace(file, temporary)


def _checked_names(argument: str, given: Sequence[str] | None, found: list[str], taken: list[str]) -> list[str]:
    """Return the names ``given`` by the user, or else the defaults ``found``. No name may repeat or be ``taken``."""
    names = found if given is None else [given] if isinstance(given, str) else list(given)
    if len(names) != len(found) or len({*names, *taken}) != len(names) + len(taken):
        raise ValueError(f"{argument} must give a name of its own to each of {found}, not {names}.")
    return names


def _with_flat_signature(model: ModelCopy) -> nn.Module:
    """Wrap the module so that it takes and returns flat tuples of tensors, as ONNX requires."""

    class Flat(nn.Module):
        # With *inputs, torch 2.9 loses the names in its shape guards.
        def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            args, kwargs = model.bind(inputs)
            return tuple(nested.tensors(model.module(*args, **kwargs)))

    flat = Flat()
    share_contents(flat, model.module)  # adding the module as a child would prefix the weight names in the file
    return flat.eval()


def _write(model: ModelCopy, path: Path, opset: int, fold: bool) -> None:
    flat, example, axes = _with_flat_signature(model), (tuple(model.example),), model.axes
    shared: Any = {"input_names": model.input_names, "output_names": model.output_names, "opset_version": opset}
    with explained(
        f"torch could not export this model to ONNX opset {opset}; its reason is above. Try another opset= "
        f"(those below {_FIRST_DYNAMO_OPSET} use torch's older exporter, which traces), or dynamic=False. "
        f"If the reason is a branch on the data: {_BRANCH_REPAIR}"
    ):
        # Only the older, tracing exporter supports eager quantization.
        if model.quantized or opset < _FIRST_DYNAMO_OPSET:
            named = dict(zip(model.input_names, axes))
            with forbid_data_reads(example[0], _BRANCH_REPAIR):
                torch.onnx.export(
                    flat, example, path, dynamo=False, dynamic_axes=named, do_constant_folding=fold, **shared
                )
        else:
            shapes = (tuple(own or None for own in axes),)
            exported: Any = torch.onnx.export(
                flat, example, dynamic_shapes=shapes, optimize=fold, verbose=False, **shared
            )
            if not fold:
                optimizer = require("onnxscript.optimizer", "onnx", "Exporting to ONNX")
                optimizer.fold_constants(exported.model)
                optimizer.remove_unused_nodes(exported.model)
            exported.save(path)
    stored = require("onnx", "onnx", "Exporting to ONNX").load(path, format="protobuf", load_external_data=False)
    for entry in stored.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version != opset:
            raise ExportError(f"torch wrote opset {entry.version} when asked for {opset}. Pass opset={entry.version}.")


def _onnxruntime_function(model: ModelCopy, path: Path) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    runtime = require("onnxruntime", "onnx", "Exporting to ONNX")
    options = runtime.SessionOptions()
    # Check the file as it was written. Optimization would switch to integer kernels, which round differently.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # every error that it would log is also raised
    try:
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(
            f"onnxruntime cannot load the exported model: {error}\nTry an older opset=, or a float32 model."
        ) from error
    used = {entry.name for entry in session.get_inputs()}  # the tracing exporter drops inputs that nothing reads

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(model.input_names, inputs) if name in used}
        return [torch.tensor(array) for array in session.run(model.output_names, feed)]

    return run
