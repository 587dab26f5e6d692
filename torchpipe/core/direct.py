"""Calling a chain directly, without an Epoch."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from torchpipe.core.context import Run, Scope, current
from torchpipe.core.frequency import Frequency
from torchpipe.core.lint import check_update_order
from torchpipe.core.node import Operator
from torchpipe.core.plan import Plan, Probe
from torchpipe.utils.batches import samples_in
from torchpipe.utils.errors import PipelineError, warn


class DirectCalls:
    """The plan and the running state of a chain that is called directly."""

    def __init__(self, op: Operator) -> None:
        self.run = Run()
        self.run.started = time.monotonic()
        self.scope = Scope(self.run, "valid")
        self.plan = Plan(op, self.scope)
        self._started = self._is_bound = False
        if self.plan.trains:
            self.scope.name = "train"
            self.scope.training = self.run.trains = True
        self.plan.root.infer(Frequency("batch"))
        check_update_order(self.plan)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this file's globals may be gone, so the function is a default argument.
        if not is_finalizing() and hasattr(self, "plan"):
            self.plan.close()

    def call(self, *args: Any) -> Any:
        plan = self.plan
        if len(args) != 2 and (plan.steps or len(args) != 1):
            form = "holds a Step, so call it as chain(module, sample)" if plan.steps else "is called as chain(data)"
            raise PipelineError(f"This chain {form}, not with {len(args)} argument{'s' * (len(args) != 1)}.")
        outer = None if plan.trains else current.get()
        if outer is not None and len(args) == 1:
            # A helper chain inside another operator sees, and logs to, the pass that is running.
            if not self._is_bound:
                self._bind(None)
            return plan.root.run(args[0])
        self._bind(args[0] if len(args) == 2 else None)
        if outer is not None:
            for step in plan.steps:  # called by another Step or operator, whose loss may need the graph
                step.wants_graph = torch.is_grad_enabled() if step.gradient is None else step.gradient
        with self.scope.entered():
            result = plan.run_batch(args[-1], samples_in(args[-1]))
        if self.run.metrics_buffer.writers_wait:
            self.run.metrics_buffer.flush()  # no later call is promised, and the caller may close the writer
        return result

    def _bind(self, module: Any) -> None:
        is_new = module is not self.scope.module or not self._started
        if is_new:
            self.scope.module = module
            self.run.modules = self.plan.modules()
        self.plan.move()
        if not self._started:
            with self.scope.entered():
                self.plan.start(Probe())
            self._started = True
        if is_new or not self._is_bound:
            self._is_bound = False  # if binding raises, the next call raises too
            self.plan.bind()
            self._is_bound = True

    def finish(self) -> dict[str, Any]:
        if not self._started:
            return {}
        with self.scope.entered():
            summary = self.plan.end_pass()
        self.run.epoch += 1
        reason = self.run.stop_reason
        self.run.forget_stop()
        if reason is not None:
            warn(f"This chain asked to stop ({reason}), but direct calls have no run to end. Drive it with a tp.Loop.")
        return summary
