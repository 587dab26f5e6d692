"""What an operator declares about itself. The engine reads these traits, and never an operator's class."""

import dataclasses
from typing import Any, Self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What torchpipe may assume about an operator. Assign one to the operator's attribute ``traits``.

    The defaults assume nothing. A subclass inherits its base's traits. If it overrides a method it is opaque again,
    and if that method is ``forward`` it also loses the traits that describe its output.

    Attributes:
        is_opaque: It may use the autograd graph of its input, or change gradients or parameters. With False,
            ``compile=True`` can compute the gradients before the operator runs.
        capturable: As a :class:`PerUpdate` or an :class:`Accumulator`, it can be replayed as part of a CUDA graph. It
            only launches kernels, on its input and on the tensors in its attributes, which it may assign anew. It reads
            no value on the host, and no setting but its attributes. This counts only with ``is_opaque=False``.
        passes_input: It returns its input.
        selects: It returns these keys of its input, as :class:`Select` does.
        keeps_values: It returns the same numbers, though perhaps detached or on another device.
        keeps_direction: If a lower or a higher input is better, so is such an output. ``mode="auto"`` relies on that.
        returns_step_output: It is a Step whose output begins with ``(loss, predictions, targets)``, and whose loss is
            that of its criterion, or else of its model.
        cuts_graph: No gradient flows back through it.
        reduces: It returns one result for many batches, and all processes get the same result.
        needs_history: It is pointless on a single value, as early stopping is.
        needs_total: It cannot run unless ``context().planned`` is known.
        keeps_state: It has running state, so it has to stand in a chain, where checkpoints find it.
        state_per_rank: Its state may differ between processes.
        required_in_checkpoint: A checkpoint from a chain without it belongs to a different chain.
        uses_collectives: It may wait for the other processes.
        needs_all_ranks: It cannot run in one process of several.
        conditional: Its branches run for some inputs only.
        counts_inputs: A count decides for which inputs its branches run.
        repeats: Its branch runs on each part of one input.
        returns_branch_output: It returns what its branches return.
        reduces_branch_input: All processes give its branches the same value.

    Example::

        class Loss(tp.Operation):
            traits = tp.Traits(is_opaque=False, selects=("loss",))

            def forward(self, output):
                return output.loss
    """

    is_opaque: bool = True
    capturable: bool = False
    passes_input: bool = False
    selects: tuple[Any, ...] = ()
    keeps_values: bool = False
    keeps_direction: bool = False
    returns_step_output: bool = False
    cuts_graph: bool = False
    reduces: bool = False
    needs_history: bool = False
    needs_total: bool = False
    keeps_state: bool = False
    state_per_rank: bool = True
    required_in_checkpoint: bool = True
    uses_collectives: bool = False
    needs_all_ranks: bool = False
    conditional: bool = False
    counts_inputs: bool = False
    repeats: bool = False
    returns_branch_output: bool = False
    reduces_branch_input: bool = False

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes."""
        return dataclasses.replace(self, **changes) if changes else self


def overridden_methods(op: object) -> set[str]:
    """The methods that an operator's classes override below the one that declares its traits."""
    defined: set[str] = set()
    for holder in (op, *type(op).__mro__):
        attributes = vars(holder)
        if isinstance(attributes.get("traits"), Traits):
            return {name for name in defined if hasattr(holder, name)}
        if holder is not op:
            defined |= {name for name, value in attributes.items() if callable(value) and not name.startswith("__")}
    return defined


def traits_of(op: object) -> Traits:
    """An operator's traits, without the claims that its overrides may have made false."""
    # An operator may use the name `traits` for something of its own.
    candidates = (vars(holder).get("traits") for holder in (op, *type(op).__mro__))
    traits = next((each for each in candidates if isinstance(each, Traits)), Traits())
    overridden = overridden_methods(op)
    if "forward" in overridden:
        traits = traits.replace(
            passes_input=False, selects=(), keeps_values=False, keeps_direction=False, returns_step_output=False
        )
    return traits.replace(is_opaque=True, capturable=False) if overridden or traits.is_opaque else traits
