"""One of ``benchmarks.gpu_models`` under each loop: ``python -m benchmarks.gpu_speed MLP cuda``.

An update is forward, backward, clipping, AdamW, a cosine schedule and a mean loss, with the batches on the device. The
loops run one after another, so that each has the device's memory to itself. A peak is in tensors, from the start, and
without the data.
"""

import argparse
import copy
import functools
import math
import statistics
import sys

import torch
from torch.utils._pytree import tree_map

from benchmarks import loops, measuring
from benchmarks.contenders import now
from benchmarks.gpu_goals import OURS, PLAIN, RECORDED, RECORDED_COMPILED, REDUCE_OVERHEAD, Figure
from benchmarks.gpu_models import MODELS

# The goals need the first four, and a capture that fails can spoil those after it.
LOOPS = {
    PLAIN: loops.plain,
    OURS: loops.torchpipe,
    RECORDED: loops.recorded,
    RECORDED_COMPILED: functools.partial(loops.recorded, compile=torch.compile),
    REDUCE_OVERHEAD: functools.partial(loops.by_hand, compile=functools.partial(torch.compile, mode="reduce-overhead")),
}
# reduce-overhead first replays a shape when it comes for the third time.
WARM_UP_PASSES, WARM_UP_BATCHES, ROUNDS = 4, 2 * measuring.SHORT_STEP_BATCHES, 7


def measure(loop, workload, device, small):
    torch.compiler.reset()
    clock, batches = functools.partial(now, device), len(workload.batches)
    workload = workload._replace(model=copy.deepcopy(workload.model))
    if loop not in (PLAIN, OURS):
        workload = loops.channels_last(workload)
    on_device = tree_map(lambda tensor: tensor.to(device), workload.batches)
    warm_up_passes = 1 if small else max(WARM_UP_PASSES, math.ceil(WARM_UP_BATCHES / batches))
    with measuring.tensor_peak(device) as peak:
        started = clock()
        one_pass = LOOPS[loop](workload._replace(model=workload.model.to(device), batches=on_device), full=False)
        losses = [one_pass()["loss"] for _ in range(warm_up_passes)]
        warm_up = clock() - started
        usual = statistics.median(measuring.timed(one_pass, clock) for _ in range(1 if small else ROUNDS))
    if not all(map(math.isfinite, losses)):
        raise FloatingPointError(f"The mean losses of the first passes are {losses}.")
    reserved = torch.cuda.max_memory_reserved() if device.type == "cuda" else peak.bytes
    warm_up = max(warm_up - warm_up_passes * usual, 0)
    return Figure(loop, usual / batches * 1e3, peak.bytes / 2**20, reserved / 2**20, warm_up, losses[-1])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    workload, failed = MODELS[options.model](options.small), []
    for loop in LOOPS:
        try:
            with measuring.fall_backs() as notes:
                print(f"= {measure(loop, workload, options.device, options.small)}", flush=True)
        except Exception as error:
            sys.excepthook(*sys.exc_info())
            notes = [f"{loop} fails: {error!r:.200}"]
            failed.append(loop)
        for note in notes:
            print(f"=   {note}", flush=True)
    if {PLAIN, OURS} & set(failed):
        sys.exit("Only a rival may fail.")


if __name__ == "__main__":
    main()
