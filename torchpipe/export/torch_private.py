"""The private torch API that export needs."""

from torch import nn


def share_contents(wrapper: nn.Module, module: nn.Module) -> None:
    """Make ``wrapper`` use the same tables of parameters, buffers and children as ``module``.

    The tables are shared, not copied, because exporters swap the tensors in them while tracing.
    """
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[table] = getattr(module, table)
