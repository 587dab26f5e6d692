"""Running some nodes of a chain once more, in the middle of a run, and putting back what they change."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from torchpipe.core.context import Scope
from torchpipe.core.node import Node, with_inside
from torchpipe.core.process_group import ProcessGroup
from torchpipe.distributed import ranks
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.modules import eagerly, has_collectives_in_forward
from torchpipe.utils.torch_private import preserved_versions


def can_run_alone(scope: Scope) -> bool:
    """Whether one process can run the Steps without the others."""
    return not (scope.process_group.step_communicates or has_collectives_in_forward(scope.module))


@contextlib.contextmanager
def rehearsal(scope: Scope, nodes: Iterable[Node[Any]]) -> Iterator[Rollback]:
    """Within a block the nodes run eagerly, whole and in this process alone, and log nothing.

    Afterwards the context and the RNG state are put back, and what the nodes can reach, but for large tensors and the
    insides of a library's objects. An autograd graph from before the block can still be differentiated.
    """
    nodes = list(with_inside(list(nodes)))
    scope.flush()
    with rng_state.preserved(), Rollback(ignore=(Exception,)) as rollback, ranks.alone(), eagerly():
        roots = [scope.module, *(node.live for node in nodes)]
        rollback.snapshot_reachable(roots, skip=[scope, *nodes, *scope.run.optimizers], is_quick=True)
        for each in (scope, *(node for plan in scope.run.plans if plan.scope is scope for node in plan.nodes)):
            rollback.callback(vars(each).update, dict(vars(each)))
        scope.process_group, scope.item_counts = ProcessGroup(), {}
        scope.in_closure = scope.in_batch = scope.wants_plain_steps = True
        with scope.entered(), preserved_versions(each for each in rollback.objects if isinstance(each, Tensor)):
            yield rollback
