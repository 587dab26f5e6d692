"""The runs and data positions that are stored in format 2. ``python -m tests.stored.format_2 FOLDER`` wrote them."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune

import torchpipe as tp
from tests.stored import loops
from tests.stored.loops import network, points, where

FOLDER = Path(__file__).with_name("format-2")


class Broken(Exception):
    pass


def break_at(position):
    def probe():
        if where() == position:
            raise Broken

    return probe


def run_changing(folder, phase=0, probe=lambda: None, lr=0.05, **options):
    """A run on a frozen layer that prunes, adds a group, hides an optimizer, and collects 140 batches in a pass."""
    net = torch.nn.Sequential(loops.filled(torch.nn.Linear(3, 3), 0).requires_grad_(False), *network(phase))
    opt, hidden = torch.optim.Adam([net[3].weight], lr, eps=1e-3), torch.optim.SGD([net[3].bias], 0.01, 0.9)
    batches = []

    def note(data):
        batches.append(where())
        hidden.step()
        probe()
        return data

    def change(loss):
        prune.l1_unstructured(net[1], "weight", 2)
        if tp.context().epoch == 0:
            opt.add_param_group({"params": list(net[1].parameters())})
        return loss

    def may_fail(data):
        probe()
        return data

    learn = tp.Select("loss") ** tp.ZeroGrad(net) ** tp.Backward() ** tp.Optimize(opt) ** tp.Mean() ** tp.Log("loss")
    order = tp.Select("predictions") ** tp.Collect() ** loops.by_place ** tp.Log("order")
    feed = tp.Feed(points(140), 1, transform=may_fail)
    train = tp.Epoch(tp.Step(cross_entropy) ** tp.Split(learn, order, note), net, feed)
    watch = tp.Select("loss") ** change ** tp.Log("again") ** may_fail ** tp.Save(net, folder / "best.pt", top=2)
    run_dir = tp.RunDir(folder, resume=True, keep=1, source=False, save_frozen=False, **options)
    history = tp.Loop(train**watch, epochs=3, run_dir=run_dir, hparams={"lr": lr}, progress=False).run()
    return {"history": dict(history), "weights": net.state_dict(), "lr": opt.param_groups[0]["lr"]}, batches


def break_in_loading():
    """Only the data's probe is called before its batch is noted, so this fails there."""
    return break_at(("train", 1, 135))


def break_before_saving():
    calls = []

    def probe():
        if where() == ("train", 1, 0):
            calls.append(where())
        if len(calls) == 3:  # the first batch's two, and then the stage's
            raise Broken

    return probe


class Counted(loops.Counting):
    def __call__(self, row):
        self.calls += 1
        return row + 100 * self.calls


def texts():
    return [list(range(start, start + 1 + start % 4)) for start in range(12)]


# Their orders come from torch's and NumPy's generators.
FEEDS = {
    "pack": lambda: tp.Feed(tp.data.pack(texts(), 3), 2, transform=Counted(), seed=0),
    "buffer": lambda: tp.Feed(tp.data.pack(texts(), 2), 2, shuffle=True, buffer=3, seed=0),
    "mix": lambda: tp.Feed(tp.data.mix([range(3), range(10, 15)], [1, 2]), 2, seed=0),
    "by_length": lambda: tp.Feed(
        torch.arange(12), batch_sampler=tp.data.by_length(map(len, texts()), tokens=6), transform=Counted(), seed=0
    ),
}


def main(folder):
    from tests.stored import feeds, write

    folder.mkdir()  # refuses one that is there
    os.chdir(folder)  # so that all paths in the files are relative
    runs = {
        "evaluation": lambda path: loops.run_everything(path, probe=break_at(("valid", 2, 2))),
        "loading": lambda path: run_changing(path, probe=break_in_loading()),
        "saving": lambda path: run_changing(path, probe=break_before_saving()),
    }
    for name, run in runs.items():
        with mock.patch("socket.gethostname", lambda: "host"), contextlib.suppress(Broken):
            run(Path(name))
            raise AssertionError(f"{name} ran to its end.")
        write.tidy(Path(name))
    positions = {"draws": feeds.draws()}
    for kind, make in FEEDS.items():
        feed = make()
        batches = iter(feed)
        feeds.read(batches, 2)
        positions[kind] = {"state": feed.state_dict(), "rest": feeds.read(batches, 4)}
    torch.save(positions, "positions.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
