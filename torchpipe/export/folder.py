"""Write sample inputs and outputs, and bundle them in one folder with the exported models."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.export.model_copy import Dynamic, exporting, named_tensors
from torchpipe.export.native import program, torchscript
from torchpipe.export.to_onnx import onnx, with_files_beside
from torchpipe.models.class_indices import Names, class_names
from torchpipe.models.weights import save_weights
from torchpipe.storage.files import PathLike, atomic
from torchpipe.utils import nested
from torchpipe.utils.errors import one_of
from torchpipe.utils.text import are_strings

_MANIFEST_VERSION = 1
Format = Literal["onnx", "program", "torchscript"]

_FORMATS: dict[Format, tuple[Any, str]] = {
    "onnx": (onnx, "model.onnx"),
    "program": (program, "model.pt2"),
    "torchscript": (torchscript, "torchscript.pt"),
}


def samples(module: nn.Module, sample: Any, path: PathLike, *, labels: Any = None) -> Path:
    """Write one batch's inputs, the module's outputs and the labels as ``.npz``, to test a deployment against.

    The keys are ``inputs/<name>`` and ``outputs/<name>``, with the default names of :func:`onnx`, and
    ``labels/<name>``, which is ``labels/label`` for one tensor. ``labels`` defaults to a mapping sample's labels.
    """
    if labels is None and isinstance(sample, Mapping):
        labels = sample.get("labels")
    if labels is not None and not nested.tensors(labels) and not are_strings(labels):
        labels = torch.as_tensor(labels)
    with exporting(module, sample) as model:
        groups = {
            "inputs": zip(model.input_names, model.inputs),
            "outputs": zip(model.onnx_output_names(), model.outputs),
            "labels": named_tensors(labels, "label"),
        }
    arrays: Any = {f"{group}/{name}": _array(tensor) for group, named in groups.items() for name, tensor in named}
    if are_strings(labels):
        arrays["labels/label"] = np.array(labels)
    with atomic(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, **arrays)
    return Path(path).expanduser()


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)  # NumPy has no bfloat16


def bundle(
    module: nn.Module,
    sample: Any,
    path: PathLike,
    *,
    labels: Any = None,
    classes: Names | None = None,
    formats: Format | Iterable[Format] | Mapping[Format, Mapping[str, Any]] = ("onnx", "program", "torchscript"),
    dynamic: Dynamic = True,
) -> Path:
    """Write the exports, ``samples.npz``, ``weights.pt`` and ``manifest.json`` to a new folder, and return its path.

    Args:
        module: The model.
        sample: One batch of inputs.
        path: The folder, which must be missing or empty.
        labels: As in :func:`samples`.
        classes: The names of the classes, for the manifest.
        formats: Any of ``"onnx"`` (``model.onnx``), ``"program"`` (``model.pt2``) and ``"torchscript"``
            (``torchscript.pt``), or a mapping from format names to the options of their export functions.
        dynamic: As in :func:`onnx`.
    """
    target = Path(path).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty folder. Remove it, or choose another path.")
    formats = [formats] if isinstance(formats, str) else formats
    options = formats if isinstance(formats, Mapping) else {name: {} for name in formats}
    writers = {name: _FORMATS[one_of("A format", name, *_FORMATS)] for name in options}
    manifest = {
        "version": _MANIFEST_VERSION,
        "torch": str(torch.__version__),
        "files": {"weights": "weights.pt", "samples": "samples.npz", **{name: writers[name][1] for name in writers}},
        "classes": None if classes is None else class_names(range(len(classes)), classes),
    }
    # A folder that exists is filled, and not replaced: it may be the working folder, or a mount point.
    with with_files_beside(target / "manifest.json") if target.exists() else atomic(path) as folder:
        samples(module, sample, folder / "samples.npz", labels=labels)
        save_weights(module, folder / "weights.pt")
        for name, (write, file) in writers.items():
            try:
                write(module, sample, folder / file, **{"dynamic": dynamic, **options[name]})
            except Exception as error:
                error.add_note(f"No bundle was written. To go without {name!r}, leave it out of formats=.")
                raise
        text = json.dumps(manifest, indent=2, ensure_ascii=False, default=lambda name: name.item())  # NumPy's numbers
        (folder / "manifest.json").write_text(text, encoding="utf-8")
    return target
