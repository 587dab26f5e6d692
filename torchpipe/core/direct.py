"""Running a chain without a runner."""

from typing import Any

import torch

from torchpipe.core.context import Context, Run, current
from torchpipe.core.doubts import doubts
from torchpipe.core.errors import PipelineError, warn
from torchpipe.core.nested import batch_size
from torchpipe.core.operation import Operation
from torchpipe.core.plan import Plan


class DirectCalls:
    """The state of a chain that is called by hand."""

    def __init__(self, op: Operation) -> None:
        self.run = Run(trains=False)
        self.plan = plan = Plan(op, Context(self.run, "valid", training=False))
        if any(place.op._role == "epoch" for place in plan.places):
            raise PipelineError("An Epoch is not called. Write epoch.run(), or tp.Loop(stage, epochs=1).run().")
        if plan.trains:
            plan.context.name, plan.context.training, self.run.trains = "train", True, True
        plan.root.expect(None)
        for message in doubts(plan):
            warn(message)

    def call(self, *args: Any) -> Any:
        plan = self.plan
        if len(args) != 2 and (plan.steps or len(args) != 1):
            form = "holds a Step, so call it as chain(module, sample)" if plan.steps else "is called as chain(data)"
            raise PipelineError(f"This chain {form}, not with {len(args)} argument{'s' * (len(args) != 1)}.")
        if len(args) == 1 and not plan.trains and current.get() is not None:
            # A helper chain inside another operator sees, and logs to, the pass that is running.
            return plan.root.run(args[0])
        plan.bind(args[0] if len(args) == 2 else None)
        if current.get() is not None and not plan.trains:
            for step in plan.steps:  # called by another Step or operator, whose loss may need the graph
                step.wants_graph = torch.is_grad_enabled() if step.gradient is None else step.gradient
        token = current.set(plan.context)
        try:
            result = plan.run_batch(args[-1], batch_size(args[-1]))
        finally:
            current.reset(token)
        if self.run.logbook.writers_wait:
            self.run.logbook.flush()  # no later call is promised, and the caller may close the writer
        return result

    def finish(self) -> dict[str, Any]:
        token = current.set(self.plan.context)
        try:
            summary = self.plan.end_pass()
        finally:
            current.reset(token)
        self.run.epoch += 1
        reason, self.run.stop_reason, self.run.diverged = self.run.stop_reason, None, False
        if reason is not None:
            warn(f"This chain asked to stop ({reason}), but direct calls have no run to end. Drive it with a tp.Loop.")
        return summary
