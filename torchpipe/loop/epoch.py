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

    An empty pass is an error. In training, ``batches`` must be a multiple of ``accumulate``.

    **Train and eval modes.** Training calls ``train()`` on each module that it optimizes, so an override always runs.
    In a module that is in train mode already, frozen parts and single dropout or norm layers keep the mode that you
    gave them. An optimizer with ``train()`` and ``eval()``, such as a schedule-free one, is in eval mode for each stage
    that does not train, so Save and EarlyStop keep its averaged weights. A run ends with it in train mode, unless
    ``restore=`` has put evaluated weights back.

    **Evaluation** also covers the modules that its operators hold. No two evaluations draw the same random numbers, and
    each leaves alone the global generators and those in the models that its Loop trains. Once the Loop has trained, the
    observers of quantization-aware training pause in it, so an evaluation calibrates them only before that.

    **Item counts.** ``size`` comes first, then ``context().set_num_items``, then the loss's autograd graph, then the
    samples.

    - ``size`` sees the batch before it moves, so it is a host sync only if the Feed has put the batch on a GPU.
    - The graph shows the elements of a mean, the targets that count in a cross-entropy, with ``ignore_index`` and class
      weights, or the ``count`` of ``errors.sum() / count``. If it shows nothing, and batches differ in their ignored
      labels, one warning asks for ``size``. Losses that are sums add.
    - The samples are a Feed's count, unless the targets show that ``collate`` dropped some. For other data they are the
      batch's ``num_graphs``, or the length of its targets, its list or its first tensor. A mapping of Feeds goes by the
      first one.
    - A batch without items counts for nothing, even if its loss is NaN, and makes no step. It still steps under Opacus,
      whose accounting needs that. If all labels are ignored but are counted on the GPU, it steps with zero gradients,
      to avoid a sync.

    **Compiling.**

    - The fused step needs float32 or float64. The optimizer's own ``step`` runs with a closure, step hooks or on the
      CPU a scaler, and while a parameter has no state. Schedule, Log and your operators stay outside the graphs. With
      several processes, communication does not overlap with backward.
    - An axis becomes dynamic once it has had three sizes. The first graph that is needed twice is compiled, and any
      other after 64 runs. RNN, GRU and LSTM are compiled on the CPU in float32 without ``proj_size``, and otherwise run
      on torch's kernels.
    - Before its first use, a graph's outputs, gradients and in-place writes are compared with an eager step's. They may
      be off by 0.1% of their norm in float32, 2% on CUDA and 10% in 16 bits, plus twice what a rounding-sized change of
      the parameters does. Otherwise the graph runs on torch's kernels, as when random draws are reordered. On the CPU,
      dropout draws as in eager mode, and an index out of range raises IndexError or RuntimeError.
    - A change in what the Step reads traces it again: attributes, methods, globals, closures, ``context()``, hooks,
      modes, ``requires_grad`` or shapes. Its side effects happen once for each batch. Calls to ``logging`` and
      ``warnings`` come after the graph, and name torchpipe's line.
    - If forward and backward are compiled separately, they lack the faster CPU operators. The outputs then have an
      autograd graph of one node: it cannot be differentiated twice, and a hook on ``predictions`` does not get the
      gradient from ``loss``. Such a Step is eager if its outputs depend on different parameters.
    - A ``torch.Generator`` of your own also breaks the trace. The code between breaks is compiled after some 64 runs,
      and is eager if it is differentiated twice. If that first happens later, it is an error, and the next ``run()`` is
      eager. ``torch.autograd.grad`` for a detached input is no break, unless backward is compiled separately.
    - These run eagerly too: a recurrent layer under a gradient penalty, ``backward()`` in forward, hooks for all
      modules, ``parameter.data = ...``, reshaping an input in place, outputs that go to several Backwards, an autograd
      graph that is left for a later Step, and devices other than the CPU and CUDA.
    - A resumed run keeps its fallback, unless the checkpoint was written with ``compile=False``.

    **CUDA graphs.**

    - The batch is copied in, and the outputs that the chain reads are copied out, so you may keep them. Other tensors
      are read in place. If one's address changes, the graph is captured again; if that happens within 64 steps, the
      tensor is copied in from then on. Convolutions run channels-last, while your tensors keep their layout.
    - Schedulers run on the host, and changing settings are copied to the device. Your own operator splits the second
      graph, unless its :class:`Traits` say ``capturable``. That graph is replayed after an eager Step too.
    - With fp16 and one optimizer, the scaler drops a step inside the graph. The host learns that one batch late, and
      only then steps the scheduler. An operator outside the graph waits for it.
    - All graphs share one memory pool, of about the largest one's activations. The kernels run without a graph beyond
      128 shapes, if the Step uses a CPU tensor or syncs, and with one warning if a capture fails or differs from eager
      mode.

    **Slices.** Tuples, mappings, dataclasses and lists of samples are cut without ``split``. The slices run twice, with
    the same random numbers, if your own operator makes the loss, or if the loss adds means over different items. That
    last kind runs eagerly.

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
