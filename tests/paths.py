"""The package's files that one batch of the README's chain runs, and one checkpoint: ``python -m tests.paths``."""

import collections
import queue
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import torchpipe as tp

PACKAGE = Path(tp.__file__).parent


def calls_between_two_batches(folder, every):
    """The functions that run from the start of the sixth batch to the start of the seventh, by file."""
    seen = queue.SimpleQueue()  # a checkpoint would save a list that the model's forward can reach

    def record(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(PACKAGE):
            seen.put((path.relative_to(PACKAGE).as_posix(), frame.f_code.co_qualname))

    class Net(torch.nn.Linear):
        def forward(self, inputs):
            begun.append(None)
            sys.setprofile(record if len(begun) == 6 else None)
            return super().forward(inputs)

    net, begun = Net(8, 2), []
    opt = torch.optim.AdamW(net.parameters(), lr=0.01)
    data = tp.Feed((torch.randn(2000, 8), torch.randint(2, (2000,))), 64, shuffle=True)
    step = tp.Step(torch.nn.CrossEntropyLoss(), device="auto") ** tp.Select("loss")
    learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)
    train = tp.Epoch(step**learn ** tp.Mean() ** tp.Log("loss"), net, data)
    with mock.patch("torchpipe.report.outputs.REFRESH_SECONDS", 3600):  # the display goes by the clock
        tp.Loop(train, epochs=1, run_dir=tp.RunDir(folder, every=every, source=False), progress=False).run()
    calls = collections.defaultdict(list)
    while not seen.empty():
        file, name = seen.get()
        calls[file].append(name)
    return calls


def paths(folder):
    """The calls of one batch, and those of a checkpoint in the files that the batch does not run."""
    batch = calls_between_two_batches(Path(folder, "batch"), None)
    both = calls_between_two_batches(Path(folder, "checkpoint"), 3)
    return batch, {file: names for file, names in both.items() if file not in batch}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for title, files in zip(("A batch", "A checkpoint adds"), paths(temporary)):
            print(f"{title}: {len(files)} files, {sum(map(len, files.values()))} calls")
            for file, names in files.items():
                print(f"  {file}: {', '.join(dict.fromkeys(name for name in names if '<' not in name))}")
