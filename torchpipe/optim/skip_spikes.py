"""SkipSpikes: dropping the updates whose gradients are far off. It uses public names only."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.context import context
from torchpipe.core.node import SKIP
from torchpipe.core.traits import Traits
from torchpipe.optim.per_update import PerUpdate
from torchpipe.utils.errors import NonFiniteError, PipelineError


class SkipSpikes(PerUpdate):
    """Drop an update whose gradient is not finite, or whose norm is far above those of the latest updates.

    It stands between Backward and any ClipGrad. It logs the number of dropped updates as ``skipped``. Reading the norm
    is one host sync for each update.

    Args:
        sigma: How many standard deviations above the mean make a spike, among the norms and among their logarithms.
            With None, only gradients that are not finite are dropped.
        window: How many kept updates the norm is compared with. Until there are half as many, no finite one is dropped.
        limit: Raise :class:`NonFiniteError` when so many updates in a row are dropped.

    Example::

        learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.SkipSpikes() ** tp.Optimize(opt)
        assert tp.Epoch(step**learn, net, feed).run()["skipped"] == 0
    """

    traits = Traits(is_opaque=False)
    works_on = "gradients"

    def __init__(self, sigma: float | None = 6.0, window: int = 128, limit: int = 25) -> None:
        if sigma is not None and not (isinstance(sigma, (int, float)) and sigma > 0):
            raise PipelineError(f"sigma must be a positive number, such as 6.0, or None, not {sigma!r}.")
        if not (isinstance(window, int) and isinstance(limit, int) and window >= 4 and limit >= 1):
            raise PipelineError(
                f"window must be a whole number from 4 and limit one from 1, not {window!r} and {limit!r}."
            )
        self.sigma = sigma
        self.window = window
        self.limit = limit

    def reset(self) -> None:
        self.norms: list[float] = []
        self.in_a_row = self.dropped = 0
        self.logged_in: int | None = None

    def op(self, parameters: list[Tensor]) -> Any:
        """Return ``tp.SKIP`` if the gradients of ``parameters`` are not to be used."""
        here, norm = context(), _norm([each.grad for each in parameters if each.grad is not None])
        is_dropped = not math.isfinite(norm) or self._is_spike(norm)
        self.dropped += is_dropped
        self.in_a_row = self.in_a_row + 1 if is_dropped else 0
        if is_dropped or self.logged_in != here.epoch:
            self.logged_in = here.epoch
            here.log("skipped", self.dropped)
        if self.in_a_row >= self.limit and not here.trial:
            here.stop(f"SkipSpikes has dropped {self.limit} updates in a row", checkpoint=False)
            raise NonFiniteError(
                f"SkipSpikes has dropped {self.limit} updates in a row, the last with a gradient norm of {norm:.6g}. "
                "tp.explain(loop) finds the cause of the first. Lower the learning rate, or mend the data."
            )
        if is_dropped:
            return SKIP
        self.norms = [*self.norms, norm][-self.window :]
        return parameters

    def _is_spike(self, norm: float) -> bool:
        """Near a perfect fit the norms span several orders of magnitude, which only their logarithms show as usual."""
        if self.sigma is None or len(self.norms) < self.window // 2 or norm <= max(self.norms):
            return False
        logarithms = [math.log(each + 1e-30) for each in self.norms]
        return all(
            value > statistics.fmean(usual) + self.sigma * statistics.pstdev(usual)
            for value, usual in [(norm, self.norms), (math.log(norm), logarithms)]
        )


def _norm(gradients: list[Tensor]) -> float:
    """Gradients on different meshes, or on none, cannot be stacked. So those of each mesh have their own norm first."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    total = 0.0
    meshes = [getattr(each, "device_mesh", None) for each in dense]
    for mesh in dict.fromkeys(meshes):
        own = [each.float() if each.dtype is torch.float16 else each for each, its in zip(dense, meshes) if its == mesh]
        norm: Any = torch.nn.utils.get_total_norm(own)
        total = math.hypot(total, float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
    return total
