"""Epoch: one pass of a chain over data."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import nn
from torch.utils.data import DataLoader

from torchpipe.core import lint
from torchpipe.core.context import Run, Scope
from torchpipe.core.node import SKIP, Node, shallow_copy
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.plan import Plan
from torchpipe.core.traits import Traits
from torchpipe.data.cursor import Cursor
from torchpipe.data.feed import Feed
from torchpipe.loop.epoch_node import EpochNode
from torchpipe.loop.runner import Runner
from torchpipe.slicing.sliced_step import checked_micro_batch
from torchpipe.upgrade import pickles
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, warn, whole_number
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.tracebacks import short_traceback


class Epoch(Operation):
    """One pass of a chain over data. Operators on its right run once per pass, and get its summary.

    Args:
        pipeline: The chain.
        module: A module, or a tuple or mapping of them.
        data: A Feed, a mapping of Feeds, or any re-iterable of batches.
        name: The prefix of what it logs: ``"train"`` or ``"valid"`` unless given.
        train: Whether the pass trains. By default, whether its chain holds a Backward or an Optimize.
        batches: The length of a pass. Training continues where it left off and wraps round the data; evaluation
            starts over, and ends early if the data does.
        size: A function of the batch that gives its item count, such as its number of tokens. It weights the batch in
            gradient accumulation and in means. Without it, a Step's loss is weighted by what it is a mean
            over, and any other value by the batch's samples.
        compile: Run forward and backward as one compiled graph, and SGD, Adam and AdamW as fused kernels. A Step that
            is not one graph is compiled in stretches, or runs eagerly, with one warning. On CUDA, the whole update is
            replayed as two CUDA graphs.
        micro_batch: Run forward and backward on slices of at most this many samples, to save memory. The update, and
            what each operator sees, are those of the whole batch. ``"auto"`` halves the slices when memory runs out.
            A model whose result slicing would change is refused.
        split: ``split(batch, n)`` gives the slices of ``n`` samples, for a batch without a first axis of samples.

    Example::

        train = tp.Epoch(step ** learn ** tp.Mean() ** tp.Log("loss"), net, feed)
        print(train.run()["loss"])
    """

    traits = Traits(is_opaque=False)
    micro_batch: int | Literal["auto"] | None = None
    split: Callable[[Any, int], Sequence[Any]] | None = None
    __draws_freely__ = False  # evaluation advances the global RNG state, as a plain loop does
    __asked_train: bool | None = None
    __is_named = False

    def __init__(
        self,
        pipeline: Operand,
        module: Any,
        data: Any,
        *,
        name: str | None = None,
        train: bool | None = None,
        batches: int | None = None,
        size: Callable[[Any], Any] | None = None,
        compile: bool = False,
        micro_batch: int | Literal["auto"] | None = None,
        split: Callable[[Any, int], Sequence[Any]] | None = None,
    ) -> None:
        if isinstance(pipeline, nn.Module) and isinstance(module, Operation):
            raise PipelineError("The chain comes first: write tp.Epoch(chain, module, data).")
        if not named_roots(module):
            raise PipelineError(
                f"Epoch needs a torch.nn.Module, or a tuple or mapping of them, not {short_repr(module)}."
            )
        if isinstance(data, (tuple, list)) and data and isinstance(data[0], (Feed, DataLoader)):
            raise PipelineError(
                'To read several Feeds together, name them: Epoch(chain, module, {"a": feed, "b": other}).'
            )
        if size is not None and not callable(size):
            raise PipelineError(
                f"size= is a function of the batch, such as its number of tokens, not {short_repr(size)}."
            )
        if split is not None and (micro_batch is None or not callable(split)):
            raise PipelineError("split= is a function split(batch, n), which goes with micro_batch=.")
        self.micro_batch = checked_micro_batch(micro_batch)
        self.split = split
        self.pipeline = as_operator(pipeline)
        self.module = module
        self.data = data
        self.batches = None if batches is None else whole_number("batches", batches)
        self.size = size
        self.compile = compile
        self.name = name or ""
        self.train = False
        self.__is_named = bool(name)
        self.__asked_train = train
        self.__check()

    def __check(self) -> None:
        """Refuse a chain that cannot be right, and derive ``train`` and ``name`` from it if they were not given."""
        plan = Plan(self.pipeline, Scope(Run()))
        try:
            _check_plan(plan, self.__asked_train, self.batches)
            self.train = plan.trains if self.__asked_train is None else self.__asked_train
            if not self.__has_own_name():
                self.name = "train" if self.train else "valid"
            Cursor(self.data, training=self.train)  # it refuses what cannot be data
            lint.check_complete(plan)
        finally:
            plan.close()

    def __has_own_name(self) -> bool:
        return self.__is_named or self.name not in ("", "train", "valid")

    @short_traceback
    def run(self) -> dict[str, Any]:
        """Run the next pass, and return its summary: the last value logged under each name."""
        runner = vars(self).get(pickles.RUNNER)
        if not isinstance(runner, Runner):
            # With a copy the runner does not refer back to this Epoch, so both are freed as soon as it is dropped.
            runner = vars(self)[pickles.RUNNER] = Runner([shallow_copy(self)], resumable=False)
            runner.run.metrics_buffer.listeners.remove(runner.recorder.record)  # no History is kept
            runner.outputs.rates.listeners.clear()
        vars(runner.stages[0].nodes[0].op).update(vars(shallow_copy(self)))
        runner.start_over()  # a summary must cover a whole pass, and the weights may have changed since
        runner.prepare(epochs=None, updates=None)
        with runner.boundary.signals.deferred():
            runner.go(one_epoch=True)
        if runner.run.diverged:
            warn(f"This pass was abandoned, and its summary is empty. {runner.run.stop_reason}.")
        return {} if runner.output is SKIP else dict(runner.output)

    def __edited__(self) -> None:
        self.__check()

    def __make_node__(self) -> Node[Any]:
        return EpochNode(self, self.__has_own_name())


def _check_plan(plan: Plan, train: bool | None, batches: int | None) -> None:
    for step in plan.steps:
        if step.gradient and not plan.trains and train is None:
            raise PipelineError(
                f"{step} has gradient=True, but the chain holds no Backward or Optimize.",
                "Add them, or say which kind of pass this is: Epoch(..., train=True) or Epoch(..., train=False).",
            )
    for update in plan.updates:
        if train is None and lint.lacks_optimize(update, plan):
            raise PipelineError(
                f"No Optimize follows {update.backwards[-1]}, so this chain would change no weight.",
                "Add ** tp.Optimize(optimizer) after it. If that is meant, give the Epoch train=True or train=False.",
            )
        length = update.accumulation.length
        if batches is not None and batches % length:
            raise PipelineError(
                f"batches={batches} would cut an accumulation of accumulate={length} short in every pass.",
                f"Make it a multiple of {length}.",
            )
