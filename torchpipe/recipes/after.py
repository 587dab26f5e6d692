"""The stages that ``fit(after=...)`` adds."""

import types
from collections.abc import Sequence
from typing import Any

from torchpipe.core.operation import Lambda, Operand, Operation, as_operator
from torchpipe.loop.epoch import Epoch
from torchpipe.ops.wrappers import Evaluating
from torchpipe.state import reach
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.user_code import is_users


def later_stages(after: Operand | Sequence[Operand] | None) -> list[Operation]:
    """A stage for each of ``after``, with its functions run as validation is."""
    given: list[Any] = [] if after is None else list(after) if isinstance(after, (list, tuple)) else [after]
    for each in given:
        if isinstance(each, type) or not callable(each):
            raise PipelineError(
                f"after= takes an operator, a function of the round's summaries, or a list of them, not {short_repr(each)}.",
                f"Write {each.__name__}(...)." if isinstance(each, type) else "",
            )
    return [_evaluating(as_operator(each)) for each in given]


def _evaluating(stage: Operation) -> Operation:
    if stage.find(Epoch) or stage.find(Evaluating):
        return stage
    for function in dict.fromkeys(stage.find(Lambda)):
        if not _sets_modes(function.fn):
            stage = stage.replace(function, Evaluating(function))
    return stage


def _sets_modes(function: Any) -> bool:
    """Whether its code calls ``train`` or ``eval``. Evaluating would undo that, as when a batch norm is frozen."""
    found = reach.reachable([("", function)], set(), lambda value: () if hasattr(value, "eval") else reach.parts(value))
    codes = (each.__code__ for _, each in found if isinstance(each, types.FunctionType) and is_users(each))
    return any(reach.names_in(code, "LOAD_ATTR", "LOAD_METHOD") & {"train", "eval"} for code in codes)
