"""Save, load and average weight files, including files that other libraries wrote."""

import dataclasses
import os
import pickle
import sys
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.models.surgery import Pattern, as_patterns, matches_or_is_inside
from torchpipe.storage import weight_files
from torchpipe.storage.files import PathLike, is_transient
from torchpipe.storage.remote import readable, writable
from torchpipe.utils import nested, rng_state
from torchpipe.utils.checksums import checksum, is_plain
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.modules import load_plain_weights, plain_name, plain_weights, tie
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.torch_private import is_batch_or_instance_norm, is_convolution

_KEYS = ("state_dict", "model", "model_state_dict")  # under which other libraries store a state dict
_WRAPPER_CHILDREN = ("module", "_orig_mod")


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What :func:`load_weights` did, as lists of tensor names. It prints as a short report.

    Attributes:
        loaded: Taken from the file.
        missing: In the module only.
        unexpected: In the file only.
        mismatched: Not loaded because the shapes differ. Maps each name to the file's shape and the module's shape.
        ignored: Skipped because of ``ignore``.
        resized: Loaded after the module's tensor was resized to the file's shape.
    """

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    ignored: list[str]
    resized: list[str]

    def __repr__(self) -> str:
        shapes = [f"{name} is {a} in the file and {b} in the module" for name, (a, b) in self.mismatched.items()]
        lines = [f"{len(self.loaded)} tensors match"]
        for label, names in {
            "missing from the file": self.missing,
            "not in the module": self.unexpected,
            "of another shape": shapes,
            "ignored": self.ignored,
            "resized": self.resized,
        }.items():
            if names:
                lines.append(f"{len(names)} {label}: {', '.join(names[:6])}{', ...' if len(names) > 6 else ''}")
        return "\n".join(lines)


def save_weights(module: nn.Module, path: PathLike) -> Path:
    """Write a plain state dict, on the CPU and without the prefixes of wrappers. Return the path.

    A path that ends in ``.safetensors`` gets that format, which needs the extra ``safetensors``. Any other path is
    written with ``torch.save``. The path may be a URL.
    """
    weights = nested.map_tensors(Tensor.cpu, plain_weights(module))
    with writable(path) as temporary:
        # A safetensors file gets a tied weight under each of its keys, so that load_state_dict accepts the file.
        is_tied = not weight_files.is_safetensors(temporary)
        weight_files.write(tie(weights, module) if is_tied else weights, temporary)
    return Path(path).expanduser()


def load_weights(
    module: nn.Module,
    path: PathLike,
    *,
    strict: bool = True,
    ignore: Pattern | Iterable[Pattern] = (),
    resize: bool = False,
    prefix: str = "",
) -> LoadReport:
    """Load weights into ``module``, and report what did not match.

    The file is safetensors, a state dict, or a dict that holds a state dict under ``state_dict``, ``model`` or
    ``model_state_dict``. The prefixes of DataParallel, DDP and ``torch.compile`` are ignored on both sides.

    Args:
        module: The model. It keeps its devices and dtypes.
        path: The file, or its URL. It is read with ``weights_only=True``. If it was written with
            ``save_frozen=False``, the module must already hold the frozen values.
        strict: Whether a missing, unexpected or differently shaped tensor is an error. Otherwise it is skipped.
        ignore: Patterns, as in :func:`find_parameters`, for tensors that are not loaded or reported as missing.
        resize: Give layers the shapes that the file has, as for a model whose channels were pruned away.
        prefix: Read only this part of the file, such as ``"model"`` of a LightningModule that holds ``self.model``.

    Raises:
        CheckpointError: The file cannot be read or does not fit. The module is unchanged.

    A real child named ``module`` keeps its name, and a tied weight need be in the file only once. Tensors that
    transformers' ``save_pretrained`` has renamed or split are converted back. A file in which nothing matches is
    refused even with ``strict=False``.

    Before torch 2.10, a crafted file can bypass ``weights_only=True``. Take safetensors from sources that you do not
    trust.
    """
    own = {plain_name(module, key): value for key, value in module.state_dict(keep_vars=True).items()}
    start = prefix.removesuffix(".") + "." if prefix else ""
    stored = _without_wrappers(_read(path), {start + key for key in own})
    found = {key.removeprefix(start): value for key, value in stored.items() if key.startswith(start)}
    layers = {plain_name(module, name): layer for name, layer in module.named_modules(remove_duplicate=False)}
    found = _as_transformers_names_them(found, own, layers)

    patterns = as_patterns(ignore)
    ignored = [key for key in {**own, **found} if any(matches_or_is_inside(key, pattern) for pattern in patterns)]
    for key in ignored:
        own.pop(key, None)
        found.pop(key, None)
    _fill_in_frozen(found, own, path)
    owners = {key: layers.get(key.rpartition(".")[0]) for key in own}
    differing = [key for key in own if key in found and _shapes_differ(found[key], own[key], owners[key])]
    resized = [key for key in differing if resize and found[key].ndim == own[key].ndim]
    mismatched = {key: (tuple(found[key].shape), tuple(own[key].shape)) for key in differing if key not in resized}
    loaded = [key for key in own if key in found and key not in mismatched]
    # Safetensors files hold a tied weight once, and old files have no batch counters.
    filled = {id(own[key]) for key in loaded if isinstance(own[key], Tensor)}
    absent = [key for key in own if key not in found and id(own[key]) not in filled]
    missing = [key for key in absent if not key.endswith("num_batches_tracked")]
    report = LoadReport(loaded, missing, [key for key in found if key not in own], mismatched, ignored, resized)

    if (own and not loaded) or (strict and (report.missing or report.unexpected or report.mismatched)):
        repair = _repair_hint(report, stored, own)
        raise CheckpointError(
            f"{path} does not fit this {type(module).__name__}. Nothing was loaded.\n{report}\n{repair}"
        )
    for key in resized:
        own[key].grad = None
        own[key].data = own[key].new_empty(found[key].shape)
    for layer in {owners[key] for key in resized}:
        _update_size_attributes(layer)
    load_plain_weights(module, {key: found[key] for key in loaded}, strict=False)
    return report


def average_weights(paths: Iterable[PathLike]) -> dict[str, Any]:
    """Average several weight files into a state dict. The files are read one at a time, as by :func:`load_weights`.

    Entries that cannot be averaged, such as BatchNorm's ``num_batches_tracked``, come from the first file. Parameters
    that ``save_frozen=False`` left out of the files are missing from the result, so load it with ``strict=False``.
    """
    files = [] if isinstance(paths, (str, os.PathLike)) else list(paths)
    if not files:
        raise PipelineError(
            f"average_weights needs a list of one or more files, and got {short_repr(paths)}.",
            'For the files of Save(top=...), write average_weights(Path(folder).glob("best*.pt")).',
        )
    first = _without_wrappers(_read(files[0]), ())
    averaged = [
        key for key, value in first.items() if is_plain(value) and (value.is_floating_point() or value.is_complex())
    ]
    totals = {key: first[key].to(torch.promote_types(first[key].dtype, torch.float64), copy=True) for key in averaged}
    for path in files[1:]:
        weights = _without_wrappers(_read(path), first)
        if differing := [key for key in {**first, **weights} if _signature(first, key) != _signature(weights, key)]:
            raise CheckpointError(
                f"{path} and {files[0]} are from different models: they differ in {', '.join(differing[:3])}. "
                "Average files of the same model only."
            )
        for key, total in totals.items():
            total += weights[key]
    means = {key: (total / len(files)).to(first[key].dtype) for key, total in totals.items()}
    return {key: means.get(key, value) for key, value in first.items() if not isinstance(value, _FrozenChecksum)}


def _signature(weights: Mapping[str, Any], key: str) -> Any:
    """What must be equal in all averaged files: an entry's presence and shape, or a frozen parameter's checksum."""
    value = weights.get(key)
    return value if isinstance(value, _FrozenChecksum) else (key in weights, getattr(value, "shape", None))


@dataclasses.dataclass(frozen=True)
class _FrozenChecksum:
    """A placeholder for a frozen parameter of which the file stores only a checksum."""

    checksum: str


def _as_transformers_names_them(
    found: dict[str, Any], own: Collection[str], layers: Mapping[str, Any]
) -> dict[str, Any]:
    """Undo the renaming and splitting of tensors that ``save_pretrained`` does since transformers 5."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for name, model in layers.items():
        if not isinstance(model, pretrained):
            continue
        start = f"{name}." if name else ""
        part = {key.removeprefix(start): value for key, value in found.items() if key.startswith(start)}
        is_unknown = any(start + key not in own for key in part)
        if not is_unknown or all(key in found for key in own if key.startswith(start)):
            continue
        try:
            with rng_state.preserved():
                options = {"dtype": model.dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
                twin, info = type(model).from_pretrained(None, config=model.config, state_dict=dict(part), **options)
        except Exception:  # the report will list the names that do not fit
            continue
        unfilled = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        renamed = {key: value for key, value in twin.state_dict().items() if key not in unfilled}
        renamed |= {key: part.get(key) for key in info["unexpected_keys"]}
        found = {key: value for key, value in found.items() if key in own or not key.startswith(start)}
        found = {start + key: value for key, value in renamed.items()} | found
    return found


def _fill_in_frozen(found: dict[str, Any], own: Mapping[str, Any], path: PathLike) -> None:
    """Replace each checksum in ``found`` with the module's own tensor, which must have that checksum."""
    for key, value in found.items():
        if isinstance(value, _FrozenChecksum) and key in own:
            if not is_plain(own[key]) or checksum(own[key]) != value.checksum:
                raise CheckpointError(
                    f"{path} was written with save_frozen=False, and its frozen parameter {key} had other values than "
                    "this module's. Nothing was loaded. Start from the same base weights, in the same dtype, or pass "
                    "ignore=[names or patterns] to keep the module's own."
                )
            found[key] = own[key].detach()


def _read(path: PathLike) -> Mapping[str, Any]:
    """Read the state dict in a file or at a URL."""
    with readable(path) as local:
        content, frozen = _load(local, path)
    while isinstance(content, Mapping) and (keys := [k for k in _KEYS if isinstance(content.get(k), Mapping)]):
        content = content[keys[0]]
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a state dict. Save module.state_dict().")
    return {**content, **{key: _FrozenChecksum(text) for key, text in frozen.items()}}


def _load(local: Path, path: PathLike) -> tuple[Any, Mapping[str, str]]:
    """What the file holds, and the checksums of the frozen weights that it leaves out."""
    with open(local, "rb") as file:
        start = file.read(9)
    if start.startswith(b"version h"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    # A safetensors file starts with 8 bytes of length, followed by a JSON header.
    safetensors = weight_files.safetensors() if start[8:] == b"{" and not start.startswith(b"PK\3\4") else None
    try:
        if safetensors:
            return safetensors.load_file(os.fspath(local)), weight_files.left_out_of_safetensors(local)
        _verify_zip_checksums(local)
        content = torch.load(local, map_location="cpu", weights_only=True)
        return content, getattr(content, weight_files.FROZEN, {})
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds objects other than tensors, and unpickling them could run code. If you trust it, "
            "read it with torch.load(path, weights_only=False) and save only its state dict."
        ) from error
    except Exception as error:  # a truncated file raises almost anything
        if is_transient(error):
            raise
        raise CheckpointError(f"{path} is damaged, or is not a weights file: {error}") from error


def _verify_zip_checksums(path: Path) -> None:
    """Verify the archive's CRCs, because ``torch.load`` does not notice a flipped bit."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            has_sums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out
            if has_sums and (entry := archive.testzip()):
                raise ValueError(f"the checksum of {entry} is wrong")


def _without_wrappers(weights: Mapping[str, Any], wanted: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Remove the ``module.`` and ``_orig_mod.`` that wrappers added to the keys of a state dict.

    A wrapper has one child and no tensors of its own, but so may a real layer whose child is called ``module``.
    In that case, choose the keys that match more of the ``wanted`` keys.
    """
    named: dict[str, Any] = {}
    children: dict[str, dict[str, Any]] = {}
    for key, value in weights.items():
        head, dot, rest = key.partition(".")
        if dot:
            children.setdefault(head, {})[rest] = value
        else:
            named[prefix + key] = value
    may_wrap = not named and len(children) == 1 and next(iter(children)) in _WRAPPER_CHILDREN
    for head, inner in children.items():
        named.update(_without_wrappers(inner, wanted, f"{prefix}{head}."))
    if not may_wrap:
        return named
    (inner,) = children.values()
    return max(_without_wrappers(inner, wanted, prefix), named, key=lambda keys: sum(key in wanted for key in keys))


def _shapes_differ(stored: Any, own: Any, layer: nn.Module | None) -> bool:
    if not isinstance(stored, Tensor) or not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return False
    # Quantization observers resize their own buffers when they load.
    return stored.shape != own.shape and not hasattr(layer, "calculate_qparams")


def _update_size_attributes(layer: Any) -> None:
    """Set attributes such as ``in_features`` from the layer's resized tensors."""
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif is_convolution(layer):
        first, per_group, *kernel = layer.weight.shape
        if 1 < layer.groups == layer.in_channels:  # depthwise: one group per input channel
            layer.groups = first if layer.transposed else first * layer.in_channels // layer.out_channels
        channels = (per_group * layer.groups, first)
        layer.in_channels, layer.out_channels = channels[::-1] if layer.transposed else channels
        layer.kernel_size = tuple(kernel)
    elif is_batch_or_instance_norm(layer):
        layer.num_features = len(layer.weight if layer.affine else layer.running_mean)
    elif isinstance(layer, (nn.LayerNorm, nn.RMSNorm)):
        layer.normalized_shape = tuple(layer.weight.shape)
    elif isinstance(layer, nn.GroupNorm):
        layer.num_channels = len(layer.weight)
    elif isinstance(layer, nn.Embedding):
        layer.num_embeddings, layer.embedding_dim = layer.weight.shape


def _repair_hint(report: LoadReport, stored: Mapping[str, Any], own: Collection[str]) -> str:
    if isinstance(stored.get("objects"), Mapping):
        return "For the checkpoint of a torchpipe run, use tp.load_checkpoint(path, module)."
    if not report.loaded:
        for key in stored:
            if suffixes := [name for name in own if key.endswith(f".{name}")]:
                return f"Try prefix={key.removesuffix('.' + max(suffixes, key=len))!r}."
        return f"Is the file from another model? Its keys start with {list(stored)[:3]}."
    resize = ", resize=True to take the file's shapes" if report.mismatched else ""
    return f"Pass ignore=[names or patterns] to leave these out{resize}, or strict=False to load what matches."
