"""The ways to train a Workload. Each gives a function that trains for one pass, and returns that pass's summary.

An update is forward, backward, norm clipping, AdamW, a cosine schedule and a mean loss. With ``full`` it also has an
EMA, and accuracy if the model classifies.
"""

import copy
import functools
import itertools
import math

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import torchpipe as tp
from benchmarks.workloads import classify, classify_with_own_loss, own_loss

RATE, MAX_NORM, EMA_DECAY, HORIZON = 1e-3, 1.0, 0.99, 100_000


def channels_last(workload):
    """The workload with its images and its model in that layout. The model is changed in place."""
    if not workload.has_images:
        return workload
    axes = workload.batches[0][0].ndim
    layout = torch.channels_last if axes == 4 else torch.channels_last_3d
    batches = tree_map(lambda x: x.to(memory_format=layout) if x.ndim == axes else x, workload.batches)
    return workload._replace(model=workload.model.to(memory_format=layout), batches=batches)


def _trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def step_of(workload):
    """The Step as a user would write it. The loss is the first of its outputs."""
    forward, precision = workload.forward, workload.precision
    if forward is classify:
        return tp.Step(nn.CrossEntropyLoss(), precision=precision)
    if forward in (own_loss, classify_with_own_loss):
        return tp.Step(precision=precision)
    return tp.Step(forward=lambda model, batch: (forward(model, batch),), precision=precision)


def torchpipe(workload, full=True, compile=True):
    model, optimizer = workload.model, torch.optim.AdamW(_trained(workload.model), RATE)
    learn = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.ClipGrad(MAX_NORM) ** tp.Optimize(optimizer)
    learn **= tp.Schedule(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, HORIZON))
    if full:
        learn **= tp.EMA(model, EMA_DECAY)
    chain = tp.Select(0) ** learn ** tp.Mean() ** tp.Log("loss")
    if full and workload.classifies:
        chain = tp.Split(chain, tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy"))
    return tp.Epoch(step_of(workload) ** chain, model, workload.batches, compile=compile).run


def _rates():
    """The cosine in closed form, which costs less than a scheduler."""
    return (RATE * (1 + math.cos(math.pi * step / HORIZON)) / 2 for step in itertools.count())


def _averaging(model):
    average = copy.deepcopy(model).requires_grad_(False)
    weights = [[parameter.detach() for parameter in each.parameters()] for each in (average, model)]
    buffers = [list(each.buffers()) for each in (average, model)]

    def follow():
        torch._foreach_lerp_(*weights, 1 - EMA_DECAY)
        if buffers[0]:
            torch._foreach_copy_(*buffers)

    return follow


class _Update:
    """One update by hand, on the caller's optimizer. Its sums stay on the device until ``summary``."""

    def __init__(self, workload, optimizer, full, compile, cache_casts=True):
        self.workload, self.optimizer, self.parameters = workload, optimizer, _trained(workload.model)
        forward, classifies, device = workload.forward, workload.classifies, self.parameters[0].device
        self.scores = scores = full and classifies

        def measure(model, batch):
            if not classifies:
                return forward(model, batch), None
            loss, logits, labels = forward(model, batch)
            return loss, (logits.argmax(1) == labels).sum() if scores else None

        self.measure = compile(measure) if compile else measure
        if workload.precision:
            dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[workload.precision]
            self.measure = torch.autocast(device.type, dtype, cache_enabled=cache_casts)(self.measure)
        self.follow = _averaging(workload.model) if full else None
        self.loss, self.right = torch.zeros((), device=device), torch.zeros((), dtype=torch.long, device=device)
        if scores:
            self.labels = sum(
                (each["labels"] if isinstance(each, dict) else each[1]).numel() for each in workload.batches
            )

    def __call__(self, batch):
        self.optimizer.zero_grad()
        loss, right = self.measure(self.workload.model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, MAX_NORM)
        self.optimizer.step()
        if self.follow:
            self.follow()
        self.loss.add_(loss.detach())
        if self.scores:
            self.right.add_(right)

    def summary(self):
        summary = {"loss": self.loss.item() / len(self.workload.batches)}
        if self.scores:
            summary["accuracy"] = self.right.item() / self.labels
        self.loss.zero_()
        self.right.zero_()
        return summary


def by_hand(workload, full=True, fused=True, compile=None):
    """The hand-tuned loop, or with ``fused=None`` the plain one. ``compile`` wraps forward, as torch.compile does."""
    optimizer, rates = torch.optim.AdamW(_trained(workload.model), RATE, fused=fused), _rates()
    update, (group,) = _Update(workload, optimizer, full, compile), optimizer.param_groups

    def one_pass():
        for batch in workload.batches:
            group["lr"] = next(rates)
            update(batch)
        return update.summary()

    return one_pass


plain = functools.partial(by_hand, fused=None)


def _cuda_recorder():
    """What turns an update into its replay. All its graphs share a pool: none reads what another has left there."""
    pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(update):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                update()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=side):
            update()
        return graph.replay

    return record


def recorded(workload, full=True, compile=None):
    """The whole update as one CUDA graph for each shape. On the CPU, a replay is a call on the same inputs."""
    parameters, rates = _trained(workload.model), _rates()
    rate = torch.tensor(RATE, device=parameters[0].device)
    optimizer = torch.optim.AdamW(parameters, rate, fused=True, capturable=rate.is_cuda)
    update = _Update(workload, optimizer, full, compile, cache_casts=False)
    record = _cuda_recorder() if rate.is_cuda else lambda update: update
    by_shapes, turns = {}, []
    for batch in workload.batches:
        tensors = tree_leaves(batch)
        if (shapes := tuple(tensor.shape for tensor in tensors)) not in by_shapes:
            static = tree_map(torch.clone, batch)
            by_shapes[shapes] = tree_leaves(static), record(functools.partial(update, static))
        inputs, replay = by_shapes[shapes]
        turns.append((list(zip(inputs, tensors)), replay))
    update.summary()  # the warm-up belongs to no pass

    def one_pass():
        for copies, replay in turns:
            for static, tensor in copies:
                static.copy_(tensor)
            rate.fill_(next(rates))
            replay()
        return update.summary()

    return one_pass
