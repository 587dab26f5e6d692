"""Error messages that say what to use instead of a torchtraining name that torchpipe lacks."""

from collections.abc import Callable
from typing import Any

_OWN_LOGGER = "a subclass of tp.loggers.Logger"
_TORCHMETRICS = "tp.Accuracy(), or tp.Metric around a torchmetrics metric or a function"
OURS = {
    "EarlyStopping": 'tp.EarlyStop, with mode="max" to watch for a maximum as torchtraining does',
    "Except": "tp.If(condition, accumulator), with a condition on tp.context().batch",
    "GeneratorProducer": "tp.Epoch",
    "IfElse": "tp.If(condition, op, otherwise)",
    "Iteration": "tp.Epoch, which is one pass",
    "List": "tp.Collect",
    "OnSplittedTensor": "torch.unbind ** tp.ToAll(op)",
    "Producer": "tp.Step or tp.Epoch",
    "TerminateOnNan": "tp.StopOnNan",
    "TimeStopping": "tp.StopAfter",
    "accelerators": "the same script under torchrun, or tp.distributed.launch",
    "cast": "tp.To(dtype)",
    "classification": _TORCHMETRICS,
    "comet": _OWN_LOGGER,
    "device": "tp.To(device), or tp.Step(device=...)",
    "distance": _TORCHMETRICS,
    "epochs": "tp.Loop",
    "exceptions": "tp.context().stop(reason) to end a run",
    "functional": "tp.losses, tp.Metric or tp.data.split; for mixup, timm.data.Mixup as a Feed's batch_transform",
    "iterations": "tp.Epoch, which is one pass",
    "loss": "tp.losses",
    "neptune": _OWN_LOGGER,
    "quantization": "torch.dequantize, as a function in the chain",
    "regression": _TORCHMETRICS,
    "tensorboard": "tp.Log(writer, name, kind=...), or tp.Loop(..., run_dir=...)",
}


def missing(module: str, name: str) -> AttributeError:
    """The error for a name that a module of torchpipe does not have."""
    hint = f". That is torchtraining's name. Here, use {OURS[name]}." if name in OURS else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{hint}")


def refuser(module: str) -> Callable[[str], Any]:
    """A module-level ``__getattr__`` that raises ``missing``."""

    def refuse(name: str) -> Any:
        raise missing(module, name)

    return refuse
