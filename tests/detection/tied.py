"""An evaluation whose scores all tie, so that its result depends on the data's order. Also a script for two ranks."""

import sys

import torch

import torchpipe as tp
from tests.detection.scenes import entry
from torchpipe import detection

# Images of different sizes, one object in each, and an odd number of batches whose last is short.
SAMPLES = [
    (torch.full((1, 24, 24 + index), index / 13), entry([(0, 0, 10 + index, 10)], [1 + (index % 5 == 0)]))
    for index in range(13)
]


def epoch(samples=SAMPLES, watch=lambda batch: None):
    def forward(module, sample):
        watch(tp.context().batch)
        return [entry([(0, 0, 10, 10)] * 2, [1, 2], scores=[0.5, 0.5]) for _ in sample[0]], sample[1]

    report = tp.Split(
        detection.MeanAveragePrecision(per_class=True) ** tp.Log("boxes"),
        detection.DrawBoxes(5) ** tp.Log("found", kind="image"),
    )
    return tp.Epoch(
        tp.Step(forward=forward) ** report, torch.nn.Identity(), tp.Feed(samples, 2, collate=detection.collate)
    )


if __name__ == "__main__":
    torch.save(epoch().run(), f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
