"""Log: recording a value for the History and the loggers."""

import copy
from typing import Any

from torchpipe.core.context import current
from torchpipe.core.metrics_buffer import KINDS, Kind, Listener
from torchpipe.core.node import CopiedNode, Node
from torchpipe.core.operation import Operation
from torchpipe.core.traits import Traits
from torchpipe.loggers import TensorBoard
from torchpipe.report.outputs import GuardedLogger
from torchpipe.utils.errors import PipelineError, one_of


class Log(Operation):
    """Record a value as ``<epoch name>/<name>``, for the History and the Loop's loggers.

    Write ``Log(name)``, or ``Log(writer, name)`` to send it to a SummaryWriter too, under ``name`` exactly. A number is
    a scalar, a larger tensor a histogram, and a string or a list of them text. A mapping logs each key under
    ``name/key``.

    Args:
        kind: ``"image"``, ``"figure"``, ``"audio"``, ``"histogram"``, ``"text"`` or ``"scalar"``, to say otherwise.

    An image is ``(H, W)``, ``(C, H, W)`` or ``(H, W, C)``, as uint8 or as floats from 0 to 1; other floats are
    stretched to fit. It needs the extra ``images``. Audio is samples from -1 to 1 at 44,100 Hz, or ``(samples, rate)``,
    and its channels are mixed. A histogram leaves out NaN and infinity. Any other value, such as a tuple of numbers,
    reaches only the summary. A non-finite number is logged as it is, and warns once in training or as a loss.

    Values wait on their device. They are read twice a second, when a pass ends, and when there are 2,048 or 64 MiB of
    them. In a Loop that does not train, the step counts the batches evaluated.

    These go to the loggers unasked, and not to the History or the summaries:

    - ``train/lr``, or ``lr/0`` and so on for several groups, when a pass starts and every 100 steps;
    - ``samples_per_second`` when a pass ends, and ``train/skipped_updates`` once an update has been dropped;
    - ``tokens_per_second``, without padding, if a default Step counts labels ``(samples, positions)``, or if ``size=``
      gives more than the samples of a batch with such integers.

    Example::

        chain = step ** tp.Select("loss") ** tp.Log("each batch") ** tp.Mean() ** tp.Log("each pass")
    """

    __node__: "_LogNode"
    traits = Traits(is_opaque=False, passes_input=True, required_in_checkpoint=False)

    def __init__(self, writer: Any = None, name: str | None = None, *, kind: Kind | None = None) -> None:
        if name is None:
            writer, name = None, writer
        if not isinstance(name, str) or not name or not (writer is None or hasattr(writer, "add_scalar")):
            raise PipelineError('Log needs a name, after the SummaryWriter if any: Log("loss") or Log(writer, "loss").')
        self.writer = writer
        self.name = name
        self.kind = one_of("kind", kind, *KINDS)

    def forward(self, data: Any) -> Any:
        node = self.__node__
        (current.get() or node.scope).record(self.name, data, self.kind, node.writer)
        return data

    def __deepcopy__(self, memo: dict[int, Any]) -> "Log":
        return copy.copy(self)  # a writer is an open file, which copies share

    def __make_node__(self) -> Node[Any]:
        return _LogNode(self)


class _LogNode(CopiedNode[Log]):
    def __init__(self, op: Log) -> None:
        super().__init__(op)
        self.logs = op.name
        self.splits_graph = False
        self.writer: Listener | None = None

    def start(self) -> None:
        super().start()
        if self.op.writer is not None and self.scope.rank == 0:
            self.writer = GuardedLogger(TensorBoard(self.op.writer)).record
