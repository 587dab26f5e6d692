"""Turn ``fit(after=...)`` into stages that run after validation."""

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

After = Operand | Sequence[Operand] | None


def after_stages(after: After) -> list[Operation]:
    """Return a stage for each entry of ``after``. Plain functions run in eval mode and without autograd."""
    entries: list[Any] = [] if after is None else list(after) if isinstance(after, (list, tuple)) else [after]
    for each in entries:
        if isinstance(each, type) or not callable(each):
            raise PipelineError(
                f"after= takes an operator, a function of the summaries, or a list of them, not {short_repr(each)}.",
                f"Write {each.__name__}(...)." if isinstance(each, type) else "",
            )
    return [_in_eval_mode(as_operator(each)) for each in entries]


def _in_eval_mode(stage: Operation) -> Operation:
    """Wrap the stage's plain functions in Evaluating, unless the stage sets the mode itself."""
    if stage.find(Epoch) or stage.find(Evaluating):
        return stage
    for function in dict.fromkeys(stage.find(Lambda)):
        if not _calls_train_or_eval(function.fn):
            stage = stage.replace(function, Evaluating(function))
    return stage


def _calls_train_or_eval(function: Any) -> bool:
    """Whether the function, or user code that it refers to, calls ``train()`` or ``eval()``.

    Evaluating restores the modes on exit, which would undo such a call, for example one that freezes a batch norm.
    """
    found = reach.reachable([("", function)], set(), lambda value: () if hasattr(value, "eval") else reach.parts(value))
    codes = (each.__code__ for _, each in found if isinstance(each, types.FunctionType) and is_users(each))
    return any(reach.names_in(code, "LOAD_ATTR", "LOAD_METHOD") & {"train", "eval"} for code in codes)
