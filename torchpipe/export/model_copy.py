"""The copy of a model that gets exported, with its sample inputs."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from torchpipe.export import quantization
from torchpipe.models.calling import args_and_kwargs, copy_to
from torchpipe.utils import nested, rng_state
from torchpipe.utils.modules import pruning_methods

Axes = Mapping[int, str]
Dynamic = bool | Axes | Mapping[str, Axes]


def named_tensors(value: Any, name: str) -> list[tuple[str, Tensor]]:
    """The tensors in ``value``, named by its keys or fields if it has them, and else numbered after ``name``."""
    fields = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(fields, Mapping):
        named = []
        for key, item in fields.items():
            prefix = f"{key}_" if isinstance(item, Mapping) or hasattr(item, "_asdict") else ""
            named += [(prefix + inner, tensor) for inner, tensor in named_tensors(item, str(key))]
        return named
    found = nested.tensors(value)
    return [(name if len(found) == 1 else f"{name}_{index}", tensor) for index, tensor in enumerate(found)]


class ModelCopy:
    """A copy of a module, on the CPU and in eval mode, that is called with a flat list of input tensors.

    Attributes:
        module: What is exported.
        reference: What computes the expected outputs. It differs from ``module`` only for quantized models.
        axes: For each input, the names of the dimensions that may vary.
        sizes: The size of each named dimension in ``example``.
        example: The inputs to trace with. A dynamic dimension of size 1 is grown to 2, because torch specializes on 1.
    """

    def __init__(self, module: nn.Module, sample: Any, dynamic: Dynamic) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"The first argument is the module to export, not a {type(module).__name__}.")
        self.reference = copy_to(module, torch.device("cpu")).eval()
        for layer in self.reference.modules():
            if isinstance(layer, nn.TransformerEncoder):  # no format has its nested tensors, which zero the padding
                layer.use_nested_tensor = False
            for name in pruning_methods(layer):
                prune.remove(layer, name)  # apply the mask to the weight, so that the file holds no masks
        self.quantized = quantization.is_quantized(self.reference)
        self.module = quantization.with_fixed_scales(self.reference)
        args, kwargs = args_and_kwargs(sample)
        self.args_and_kwargs = nested.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), (args, kwargs))
        self.inputs = nested.tensors(self.args_and_kwargs)
        self.input_names = [name for name, _ in named_tensors(kwargs or args, "input")]
        if not self.inputs:
            raise TypeError("sample holds no tensor. Pass one batch of inputs; torch.as_tensor converts an array.")
        try:
            if self.module is not self.reference:
                self.call(self.inputs, self.module)  # an uncalibrated quantizer raises here
            outputs = named_tensors(self.call(self.inputs), "output")
        except Exception as error:
            error.add_note("The module failed on the sample, which is one batch of its inputs, without the targets.")
            raise
        if not outputs:
            raise TypeError("The module's output holds no tensor, so there is nothing to export.")
        self.output_names = [name for name, _ in outputs]
        self.outputs = [tensor for _, tensor in outputs]
        self.let_vary(dynamic)

    def let_vary(self, dynamic: Dynamic) -> None:
        """Set ``axes``, ``sizes`` and ``example``. ``dynamic`` may refer to ``input_names``."""
        self.axes = self._axes(dynamic)
        self.sizes = {name: 2 if size == 1 else size for name, size in self._sample_sizes().items()}
        self.example = self.resized(self.sizes)

    def onnx_output_names(self) -> list[str]:
        """In ONNX no output may have the name of an input."""
        return [f"output_{name}" if name in self.input_names else name for name in self.output_names]

    def bind(self, inputs: Sequence[Tensor]) -> Any:
        """The sample's ``(args, kwargs)``, with its tensors replaced by ``inputs``."""
        remaining = iter(inputs)
        return nested.map_tensors(lambda _: next(remaining), self.args_and_kwargs)

    def call(self, inputs: Sequence[Tensor], function: Any = None) -> Any:
        """Run ``function``, by default ``reference``. The inputs are cloned, because a model may change them."""
        args, kwargs = self.bind([tensor.clone() for tensor in inputs])
        with torch.no_grad():
            return (self.reference if function is None else function)(*args, **kwargs)

    def _axes(self, dynamic: Dynamic) -> list[dict[int, str]]:
        if isinstance(dynamic, bool):
            lengths = [len(tensor) if tensor.ndim else None for tensor in self.inputs]
            batch = next((length for length in lengths if length is not None), 0)
            return [{0: "batch"} if dynamic and length == batch else {} for length in lengths]
        given: Any = dynamic
        if isinstance(given, Mapping) and all(isinstance(key, int) and key >= 0 for key in given):
            return [{dim: name for dim, name in given.items() if dim < tensor.ndim} for tensor in self.inputs]
        if not isinstance(given, Mapping) or not given.keys() <= set(self.input_names):
            raise ValueError(
                'dynamic is True, False, dimensions such as {0: "batch", 1: "tokens"}, or such dimensions for each of '
                f"the inputs {self.input_names}, not {dynamic!r}."
            )
        axes = [dict(given.get(name, {})) for name in self.input_names]
        for name, tensor, own in zip(self.input_names, self.inputs, axes):
            if not own.keys() <= set(range(tensor.ndim)):
                raise ValueError(f"dynamic gives {name} the dimensions {list(own)}, but it has {tensor.ndim}, from 0.")
        return axes

    def _sample_sizes(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for tensor, own in zip(self.inputs, self.axes):
            for dim, name in own.items():
                if found.setdefault(name, tensor.shape[dim]) != tensor.shape[dim]:
                    raise ValueError(
                        f"The dimension {name!r} has the sizes {found[name]} and {tensor.shape[dim]} in the sample. "
                        "Give dynamic= the dimensions of each input by its name."
                    )
        return found

    def resized(self, sizes: Mapping[str, int]) -> list[Tensor]:
        """Copy the inputs with other sizes of named dimensions. Rows are dropped or repeated, so values stay valid."""
        copies = []
        for tensor, own in zip(self.inputs, self.axes):
            for dim, name in own.items():
                if (size := sizes.get(name, tensor.shape[dim])) != tensor.shape[dim]:
                    tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
            copies.append(tensor.clone())
        return copies


@contextlib.contextmanager
def exporting(module: nn.Module, sample: Any, dynamic: Dynamic = False) -> Iterator[ModelCopy]:
    """Yield the copy. Preserve the RNG state, and silence torch's deprecation warnings, which no user can act on."""
    with rng_state.preserved(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "# The axis name")  # torch warns whenever two inputs share a dimension
        yield ModelCopy(module, sample, dynamic)
