"""What checkpoints cost in time, memory and room. It reads Linux's /proc, and needs 8 GB each of memory and disk.

``--lora`` adds the folder of a LoRA run on distilgpt2, which it downloads.
"""

import argparse
import ctypes
import functools
import os
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import torchpipe as tp
from torchpipe.distributed.ranks import gather

WIDTH = 500  # a layer has 1 MB
BATCHES, EVERY = 20_000, 500


def training(megabytes, *, accumulate=1, first=None, last=None):
    """An Epoch whose checkpoint has about this size: a third is weights, and the rest Adam's moments."""
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(megabytes // 3)))
    opt = torch.optim.Adam(net.parameters())
    learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, accumulate)
    chain = (first or tp.Pipeline()) ** tp.Step(nn.MSELoss()) ** tp.Select("loss") ** learn ** (last or tp.Pipeline())
    count = 3 * accumulate * tp.distributed.world_size() if accumulate > 1 else 3
    return tp.Epoch(chain, net, tp.Feed((torch.randn(count, WIDTH), torch.randn(count, WIDTH)), 1))


def loop_in(folder, *stages, epochs, every=None):
    run_dir = tp.RunDir(folder, resume=True, every=every, source=False)
    return tp.Loop(*stages, epochs=epochs, run_dir=run_dir, progress=False)


def newest_size(folder):
    return max(folder.glob("checkpoints/*.pt")).stat().st_size


class Peak:
    """How far the process's resident memory has risen above what it was at ``start``."""

    def start(self):
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide a rise
        Path("/proc/self/clear_refs").write_text("5")
        self.before = self._status("VmRSS:")

    def growth(self):
        return self._status("VmHWM:") - self.before

    @staticmethod
    def _status(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) * 1024


def save_by_hand(state, path):
    """The bare write: it neither renames, nor checks, nor drops an older file."""
    torch.save(state, path)
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def write(folder, megabytes, rounds, logged):
    """The medians of a checkpoint's time, of a save by hand, and of their ratio; and the greatest rise in memory."""
    ours, theirs, growths, marks, peak = [], [], [], {}, Peak()

    def after_checkpoint(_):
        if marks:
            ours.append(time.perf_counter() - marks["left"])
            growths.append(peak.growth())
        for index in range(0 if marks else logged):
            tp.context().log("loss", float(index))

    def before_checkpoint(_):
        for thread in threading.enumerate():
            if thread.name == "torchpipe-prune":
                thread.join()  # or it would slow the save by hand
        (optimize,) = train.find(tp.Optimize)
        os.sync()
        started = time.perf_counter()
        save_by_hand([train.module.state_dict(), optimize.optimizer.state_dict()], folder / "by-hand.pt")
        theirs.append(time.perf_counter() - started)
        (folder / "by-hand.pt").unlink()
        os.sync()  # so that neither pays for the other's cleaning up
        peak.start()
        marks["left"] = time.perf_counter()

    train = training(megabytes)
    loop_in(folder, after_checkpoint, train, before_checkpoint, epochs=rounds + 1).run()
    ratios = [a / b for a, b in zip(ours, theirs)]
    return *map(statistics.median, (ours, theirs, ratios)), max(growths)


def resume(folder, megabytes):
    """The time of a launch that has nothing left to train, and the greatest rise in memory on any rank."""
    loop, peak = loop_in(folder, training(megabytes), epochs=1), Peak()
    gather(None)
    peak.start()
    started = time.perf_counter()
    loop.run()
    return time.perf_counter() - started, max(gather(peak.growth()))


def inside_window(folder, megabytes):
    """The size of a checkpoint that falls due inside a window, and the greatest rise in memory on any rank.

    Several ranks write it once the window has closed.
    """
    peak, found = Peak(), {}

    def after_checkpoint(batch):
        if not found and any(folder.glob("checkpoints/*.pt")):
            found.update(growth=peak.growth(), size=newest_size(folder))
        return batch

    train = training(megabytes, accumulate=2, first=after_checkpoint, last=lambda _: peak.start())
    loop_in(folder, train, epochs=1, every=3).run()
    return found["size"], max(gather(found["growth"]))


def half_filled(folder, accumulator, every):
    """The time of one pass."""
    data = tp.Feed((torch.zeros(BATCHES, 2), torch.zeros(BATCHES)), 1)
    epoch = tp.Epoch(accumulator ** (lambda _: None), nn.Linear(1, 1), data, train=True)
    loop = loop_in(folder, epoch, epochs=1, every=every)
    started = time.perf_counter()
    loop.run()
    return time.perf_counter() - started


def lora(folder, save_frozen):
    """The size of the folder of two epochs of ``fit`` with early stopping."""
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    net = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)).train()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (2, 2, 16))]
    opt = torch.optim.AdamW([parameter for parameter in net.parameters() if parameter.requires_grad], 1e-4)
    run_dir = tp.RunDir(folder, save_frozen=save_frozen)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*save_frozen=False")
        tp.fit(net, data, data, optimizer=opt, epochs=2, patience=2, run_dir=run_dir, progress=False)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def apart(processes, fn, *args):
    """In processes of its own, so that no measurement inherits another's memory."""
    return tp.distributed.launch(functools.partial(fn, *args), processes)


def first_launch(folder, megabytes):
    loop_in(folder, training(megabytes), epochs=1).run()


def report_sizes(folder, megabytes, rounds):
    for logged in (10_000, 100_000) if megabytes <= 100 else (10_000,):
        ours, theirs, ratio, growth = apart(1, write, folder, megabytes, rounds, logged)
        size = newest_size(folder)
        print(
            f"writing {size / 1e6:,.0f} MB after {logged:,} logged values: {ours * 1e3:,.0f} ms, torch.save with fsync "
            f"{theirs * 1e3:,.0f} ms, ratio {ratio:.2f} (target: 1.2); memory +{growth / size:.1%} (target: 10%)"
        )
        shutil.rmtree(folder)
    apart(1, first_launch, folder, megabytes)
    size = newest_size(folder)
    for processes in (1, 2, 3):
        seconds, growth = apart(processes, resume, folder, megabytes)
        print(
            f"resuming {size / 1e6:,.0f} MB on {processes} rank(s): {seconds:.2f} s; "
            f"memory on each +{growth / size:.2f} times that (target: 1.2)"
        )
    shutil.rmtree(folder)
    for processes in (1, 2, 3):
        size, growth = apart(processes, inside_window, folder, megabytes)
        print(f"due in a window on {processes} rank(s): {size / 1e6:,.0f} MB; memory on each +{growth / size:.1%}")
        shutil.rmtree(folder)


def report_accumulators(folder):
    accumulators = {"Metric": tp.Metric(lambda predictions, targets: len(targets)), "Collect": tp.Collect()}
    for name, accumulator in accumulators.items():
        times = []
        for every in (None, EVERY):
            times.append(apart(1, half_filled, folder, accumulator, every))
            shutil.rmtree(folder)
        print(f"{name} over {BATCHES:,} batches: {times[0]:.2f} s, and {times[1]:.2f} s with every={EVERY}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Not in /tmp, which may be memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=".") as parent:
        folder = Path(parent, "run")
        for megabytes in options.megabytes:
            report_sizes(folder, megabytes, rounds=21 if megabytes <= 100 else 7)
        report_accumulators(folder)
        for save_frozen in (True, False) if options.lora else ():
            print(f"LoRA on distilgpt2, save_frozen={save_frozen}: {apart(1, lora, folder, save_frozen) / 1e6:,.1f} MB")
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
