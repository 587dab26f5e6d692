"""The second CUDA graph of a batch: all that follows the gradients.

Each node's Python code still runs for every batch, and says which kernels it wants. So no setting can go stale: a
constant or an address that differs leads to another graph, and a number that keeps changing is copied to the device.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import cuda_graph
from torchpipe.compile.captured_operators import OperatorCall
from torchpipe.compile.gradient_buffers import GradientBuffers
from torchpipe.compile.verify import first_line
from torchpipe.core.node import Node
from torchpipe.utils.errors import warn
from torchpipe.utils.torch_private import foreach, tensor_version

WARM_UPS = 2  # real runs before a capture. Libraries may sync in the first, and must not in the second.
MOST_GRAPHS = 256
LARGEST_INPUT = 1 << 20  # bytes. Copying a larger input costs more than its launches do, and each shape keeps a copy.

_Call = tuple[Callable[..., Any], Sequence[Any], int, int]  # with the numbers of its inputs and of its numbers


class KernelQueue:
    """Collects calls of functions that only launch kernels. A sequence of calls that recurs is replayed.

    Attributes:
        after_flush: Each is called once, when the present calls have been launched.
    """

    def __init__(self, device: torch.device, gradients: GradientBuffers) -> None:
        self.device = device
        self.after_flush: list[Callable[[], None]] = []
        self._gradients = gradients
        self._graphs: dict[Hashable, _StepGraph] = {}
        self._homes: dict[Hashable, Tensor] = {}
        self._clear()

    def _clear(self) -> None:
        self._calls: list[_Call] = []
        self._key: list[Any] = []
        self._resident: list[Tensor] = []
        self._inputs: list[Tensor] = []
        self._numbers: list[float] = []

    def add(
        self, function: Callable[..., Any], resident: Sequence[Any], inputs: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        """Queue a call, as ``Scope.launch`` describes it. If the function returns False, it is never replayed."""
        key = self._key
        key.append(function)
        for value in resident:
            if type(value) is list:
                self._resident += value
                key.append(len(value))
            elif isinstance(value, Tensor):
                self._resident.append(value)
                key.append(Tensor)
            else:
                key.append(value)
        for value in inputs:
            key += value.shape, value.dtype
        self._inputs += inputs
        self._numbers += numbers
        self._calls.append((function, resident, len(inputs), len(numbers)))

    def add_operator(self, node: Node[Any], live: Any, method: str, data: Any, unless: Tensor | None = None) -> None:
        """Queue a method of a ``capturable`` operator. Where the flag ``unless`` is set, it changes nothing."""
        call = OperatorCall(node, live, method, data, self.resident)
        if any(each.nbytes > LARGEST_INPUT for each in call.inputs):
            self.flush()
            getattr(live, method)(data)
        else:
            self.add(OperatorCall.run, (call, call.resident, unless), call.inputs, ())

    def resident(self, key: Hashable, value: Any) -> Tensor:
        """A tensor with this value, in the memory that ``key`` has always had. So a new pass needs no new graph."""
        home = self._homes.get(key)
        if home is not None and home is value:
            return home
        if not isinstance(value, Tensor):
            value = torch.full((), value, dtype=torch.float64, device=self.device)
        if home is None or (home.shape, home.dtype) != (value.shape, value.dtype) or home.is_inference():
            home = self._homes[key] = torch.empty_like(value, device=self.device)
        return home.copy_(value)

    def keep_gradients(self, parameters: list[Tensor]) -> None:
        """Move the gradients that lie elsewhere, as autograd's do, into memory that stays in place."""
        if elsewhere := self._gradients.elsewhere(parameters):
            self.flush()
            gradients = [parameter.grad for parameter in elsewhere]
            for parameter in elsewhere:
                parameter.grad = self._gradients.latest(parameter)
            foreach("copy_", [parameter.grad for parameter in elsewhere], gradients)

    def flush(self) -> None:
        """Launch the kernels of the calls so far."""
        if self._calls:
            calls, key, resident = self._calls, tuple(self._key), self._resident
            inputs, numbers = self._inputs, self._numbers
            self._clear()
            graph = self._graphs.get(key)
            if graph is None or not graph.reads(resident):
                graph = self._new_graph(key, resident, inputs, numbers)
            graph.run(calls, inputs, numbers)
        while self.after_flush:
            self.after_flush.pop(0)()

    def _new_graph(self, key: Hashable, resident: list[Tensor], inputs: list[Tensor], numbers: list[float]) -> Any:
        if key in self._graphs:  # a tensor has moved, and the graphs would keep its old memory
            old = set(self._graphs.pop(key).addresses).difference(map(Tensor.data_ptr, resident))
            self._graphs = {known: graph for known, graph in self._graphs.items() if old.isdisjoint(graph.addresses)}
        if len(self._graphs) >= MOST_GRAPHS:
            self._graphs = {known: graph for known, graph in self._graphs.items() if graph.is_captured}
        graph = _StepGraph(self.device, resident, inputs, len(numbers))
        if len(self._graphs) < MOST_GRAPHS:
            self._graphs[key] = graph
        return graph


class _StepGraph:
    """One sequence of calls, on fixed memory."""

    def __init__(self, device: torch.device, resident: list[Tensor], inputs: list[Tensor], numbers: int) -> None:
        self._device = device
        self._replay: Callable[[], None] | None = None
        self._runs = 0
        self._is_on_device = all(cuda_graph.is_plain_on(device, each) for each in (*resident, *inputs))
        self._can_capture = self._is_on_device
        self.addresses = list(map(Tensor.data_ptr, resident)) if self._is_on_device else []
        if self._is_on_device:
            self._resident = resident
            self._memory = [each.detach() for each in resident]  # so that no other tensor gets such an address
            self._inputs = [torch.empty_like(each) for each in inputs]
            self._on_host = torch.zeros(numbers, dtype=torch.float64, device="cpu")
            self._array = self._on_host.numpy()
            self._numbers = torch.zeros(numbers, dtype=torch.float64, device=device)

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def reads(self, resident: list[Tensor]) -> bool:
        """Whether these are the tensors that it was made for."""
        return not self._is_on_device or self.addresses == list(map(Tensor.data_ptr, resident))

    def run(self, calls: list[_Call], inputs: list[Tensor], numbers: list[float]) -> None:
        if not self._is_on_device:
            _call_each(calls, inputs, numbers)
            return
        if inputs:
            foreach("copy_", self._inputs, inputs)
        if numbers:
            self._array[:] = numbers
            self._numbers.copy_(self._on_host, non_blocking=True)  # CUDA has read pageable memory when this returns
        if self._replay is None:
            run = functools.partial(_call_each, calls, self._inputs, self._numbers.unbind())
            if self._can_capture and self._runs >= WARM_UPS:
                self._capture(run)
            if self._replay is None:
                self._warm_up(run) if self._can_capture else run()
                return
        self._replay()
        torch.autograd.graph.increment_version(self._written)

    def _warm_up(self, run: Callable[[], bool]) -> None:
        versions = {each: tensor_version(each) for each in self._resident if not each.is_inference()}
        can_replay, syncs = cuda_graph.CAPTURE_BY_DEVICE[self._device.type].warm_up(run, self._device)
        self._written = [each for each, version in versions.items() if tensor_version(each) != version]
        self._runs += 1
        self._can_capture = can_replay and not (syncs and self._runs == WARM_UPS)

    def _capture(self, run: Callable[[], bool]) -> None:
        try:
            self._graph = cuda_graph.CAPTURE_BY_DEVICE[self._device.type].capture(run, self._device)
            self._replay = self._graph.replay
        except Exception as error:
            self._can_capture = False
            warn(f"Despite compile=True, the optimizer's step runs without a CUDA graph: {first_line(error)}.")


@torch.no_grad()
def _call_each(calls: list[_Call], inputs: Sequence[Tensor], numbers: Sequence[Any]) -> bool:
    """Returns whether the calls can be replayed."""
    inputs_left, numbers_left = iter(inputs), iter(numbers)
    results = [
        function(*resident, *islice(inputs_left, own_inputs), *islice(numbers_left, own_numbers))
        for function, resident, own_inputs, own_numbers in calls
    ]
    return not any(result is False for result in results)
