"""One run, with any of trainkit's operators, as a Loop and as plain PyTorch.

As a script it makes the runs that need processes of their own. One script serves all, since starting one takes seconds.
"""

import copy
import itertools
import math
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import torchpipe as tp
from tests.helpers import loader, noisy_net, plain_net, samples, sgd, step

NAMES = ["noise", "prune", "average", "patience"]
CASES = {name: [name] for name in NAMES} | {"together": NAMES}

# A pass is two full windows and a short one, whose last batch is short too.
SAMPLES, BATCH, ACCUMULATE, EPOCHS = 76, 8, 4, 3
PLANNED = 9
ETA, GAMMA, SPARSITY, EVERY, DECAY, LIMIT = 0.01, 0.55, 0.6, 2, 0.7, 10
SAVED_AT, KILLED_AT = 11, 12  # both inside the first window of the second pass
VALID = samples(20, seed=2)


def scaler_for(fp16):
    """Its scale starts so high that a step is dropped."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**19, enabled=fp16)


def by_hand(case, net, fp16=False):
    used, opt, scaler = CASES[case], sgd(net, momentum=0.9), scaler_for(fp16)
    data, average = loader(SAMPLES, BATCH, shuffle=True), copy.deepcopy(net).eval()
    matrices = [parameter for parameter in net.parameters() if parameter.dim() > 1]
    updates = steps = misses = 0
    best, stopped, pruned, validated = math.inf, None, [], []
    for _ in range(EPOCHS):
        batches = iter(data)
        while not stopped and (window := list(itertools.islice(batches, ACCUMULATE))):
            opt.zero_grad()
            for x, y in window:
                with torch.autocast("cpu", torch.float16, enabled=fp16):
                    loss = cross_entropy(net(x), y)
                scaler.scale(loss * (len(x) / (BATCH * ACCUMULATE))).backward()
                steps += 1
                best, misses = (loss.item(), 0) if loss < best else (best, misses + 1)
                if "patience" in used and misses >= LIMIT:
                    stopped = stopped or f"no gain on {best:.3f}"
            scaler.unscale_(opt)
            for parameter in net.parameters():
                parameter.grad *= BATCH * ACCUMULATE / sum(len(x) for x, _ in window)
                if "noise" in used:
                    parameter.grad.add_(torch.randn_like(parameter), alpha=(ETA / (1 + updates) ** GAMMA) ** 0.5)
            scale = scaler.get_scale()
            scaler.step(opt)
            scaler.update()
            if scaler.get_scale() < scale:
                continue
            updates += 1
            if "prune" in used:
                pruned = prune(matrices, pruned, updates)
            for name, value in net.state_dict().items():
                if name in dict(net.named_parameters()):
                    average.state_dict()[name].lerp_(value, 1 - DECAY)
                else:
                    average.state_dict()[name].copy_(value)
        if stopped:
            break
        if "average" in used:
            validated.append(cross_entropy(average(VALID[0]), VALID[1]).item())
    weights = (average if "average" in used else net).state_dict()
    return {"weights": dict(weights), "validated": validated, "stopped": stopped, "steps": steps, "updates": updates}


@torch.no_grad()
def prune(matrices, pruned, updates):
    for matrix, places in zip(matrices, pruned):
        matrix.view(-1)[places] = 0
    if updates % EVERY == 0 or updates == PLANNED:
        counts = [round(SPARSITY * updates / PLANNED * matrix.numel()) for matrix in matrices]
        pruned = [matrix.view(-1).abs().topk(n, largest=False).indices for matrix, n in zip(matrices, counts)]
        for matrix, places in zip(matrices, pruned):
            matrix.view(-1)[places] = 0
    return pruned


def chain_for(kit, case, net, fp16=False):
    opt = sgd(net, momentum=0.9)
    chain = (
        step(precision="fp16" if fp16 else None)
        ** tp.Select("loss")
        ** tp.ZeroGrad(opt)
        ** tp.Backward()
        ** kit.GradientNoise(ETA, GAMMA)
        ** tp.Optimize(opt, accumulate=ACCUMULATE, scaler=scaler_for(True) if fp16 else None)
        ** kit.Prune(SPARSITY, EVERY)
        ** kit.Average(net, DECAY)
        ** kit.Patience(LIMIT)  # on each batch's loss, which differs between ranks
    )
    for name, kind in zip(NAMES, [kit.GradientNoise, kit.Prune, kit.Average, kit.Patience]):
        if name not in CASES[case]:
            chain = chain.without(kind)
    return chain


class Run:
    """The Loop, and what it leaves in the form that ``by_hand`` gives."""

    def __init__(self, kit, case, net, fp16=False, compile=False, folder=None, killed_at=None):
        self.net = net
        self.killed_at = killed_at
        self.steps = []
        chain = chain_for(kit, case, net, fp16)
        data = loader(SAMPLES, BATCH // tp.distributed.world_size(), shuffle=True)
        stages = [tp.Epoch(chain ** tp.Lambda(self.watch), net, data, compile=compile)]
        for average in chain.find(kit.Average):
            stages.append(tp.Epoch(step() ** tp.Select("loss") ** tp.Mean() ** tp.Log("loss"), average.module, [VALID]))
        run_dir = folder and tp.RunDir(folder, resume=True, every=SAVED_AT, source=False)
        self.loop = tp.Loop(*stages, epochs=EPOCHS, run_dir=run_dir, progress=False)

    def watch(self, loss):
        self.context = tp.context()
        self.steps.append(self.context.step)
        if self.context.step == self.killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def finish(self):
        history = self.loop.run()
        return {
            "weights": dict(self.net.state_dict()),
            "validated": list(history.get("valid/loss", [])),
            "stopped": history.stop_reason,
            "steps": self.context.step,
            "updates": self.context.updates,
        }


def kill_each(kit, folder):
    def doomed(case, fp16):
        Run(kit, case, noisy_net(), fp16, folder=folder / f"{case}-{fp16}", killed_at=KILLED_AT).finish()

    for arguments in itertools.product(CASES, [False, True]):
        child = multiprocessing.get_context("fork").Process(target=doomed, args=arguments)
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL, (arguments, child.exitcode)


def on_two_ranks(kit, folder):
    def each_case():
        rank = tp.distributed.rank()
        # With a seed of its own, a rank would start from other weights and draw other noise.
        results = {case: Run(kit, case, plain_net(seed=rank)).finish() for case in CASES}
        torch.save(results, folder / f"rank-{rank}.pt")

    tp.distributed.launch(each_case, 2)


if __name__ == "__main__":
    import trainkit

    sgd(plain_net())  # the first optimizer takes seconds of imports, which every forked process would repeat
    kill_each(trainkit, Path(sys.argv[1]))
    on_two_ranks(trainkit, Path(sys.argv[1]))
