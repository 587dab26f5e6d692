"""Train a classifier with validation, early stopping and a run folder: ``python -m torchpipe.demo``."""

import argparse
import importlib.util
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import torchpipe as tp
from torchpipe.data.idx import read_idx

Samples = tuple[Tensor, Tensor]

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def hold_out(samples: Samples, fraction: float) -> tuple[Samples, Samples]:
    """Split off a random ``fraction`` of the samples. Return the remaining samples, then that fraction."""
    inputs, labels = samples
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held, kept = order.tensor_split([round(fraction * len(labels))])
    return (inputs[kept], labels[kept]), (inputs[held], labels[held])


def digits() -> Samples:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)


def spirals(count: int = 3000, arms: int = 3) -> Samples:
    labels, radius = torch.arange(count) % arms, 0.1 + torch.rand(count)
    angle = 5 * radius + labels * (2 * math.pi / arms) + 0.2 * torch.randn(count)
    return torch.stack([angle.cos(), angle.sin()], 1) * 2 * radius[:, None], labels


def fashion_mnist(root: Path, part: str) -> Samples:
    images, labels = (read_idx(root / f"{part}-{name}-ubyte") for name in ("images-idx3", "labels-idx1"))
    return images.flatten(1) / 255, labels.long()


def train(known: Samples, test: Samples, epochs: int, run_dir: tp.RunDir) -> float:
    """Train on 90% of ``known``, stop early on the other 10%, and return the accuracy on ``test``."""
    training, validation = hold_out(known, 0.1)
    features, classes = known[0].shape[1], int(known[1].max()) + 1
    net = nn.Sequential(
        nn.Linear(features, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, classes)
    )
    opt = torch.optim.AdamW(net.parameters(), weight_decay=0.05)

    step = tp.Step(nn.CrossEntropyLoss(), device="auto")
    one_cycle = tp.Schedule(
        lambda total: torch.optim.lr_scheduler.OneCycleLR(opt, 2e-3, total_steps=total, pct_start=0.1)
    )
    learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt) ** one_cycle
    report = tp.Split(
        tp.Select("loss") ** tp.Mean() ** tp.Log("loss"),
        tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy"),
    )
    stop = tp.Select("loss") ** tp.EarlyStop(patience=5, restore=net)

    tp.Loop(
        tp.Epoch(step ** tp.Split(learn, report), net, tp.Feed(training, 64, shuffle=True)),
        tp.Epoch(step**report, net, tp.Feed(validation, 1024)) ** stop,
        epochs=epochs,
        run_dir=run_dir,
    ).run()
    return float(tp.Epoch(step**report, net, tp.Feed(test, 1024), name="test").run()["accuracy"])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchpipe.demo", description="Train a small classifier.")
    parser.add_argument("--data", choices=("digits", "spirals", "fashion-mnist"), default="digits")
    parser.add_argument(
        "--root", type=Path, default=DEBIAN_FASHION_MNIST, help="the folder of Fashion-MNIST's IDX files"
    )
    parser.add_argument("--epochs", type=int, default=25, help="the maximum number of epochs")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to make the run folder")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    torch.manual_seed(0)
    name = options.data
    if name == "digits" and importlib.util.find_spec("sklearn") is None:
        print("scikit-learn is not installed, so this trains on generated spirals instead of handwritten digits.")
        name = "spirals"
    if name == "fashion-mnist":
        try:
            known, test = fashion_mnist(options.root, "train"), fashion_mnist(options.root, "t10k")
        except (OSError, ValueError) as error:
            parser.error(
                f"{error}\n--root names the folder with the four IDX files; Debian's dataset-fashion-mnist has them."
            )
    else:
        known, test = hold_out(digits() if name == "digits" else spirals(), 0.2)

    run_dir = tp.RunDir.new(options.runs)
    accuracy = train(known, test, options.epochs, run_dir)
    if tp.distributed.rank() == 0:
        print(f"Accuracy on {len(test[1])} held-out samples of {name}: {accuracy:.4f}")
        print(f"See the curves: pip install tensorboard && tensorboard --logdir {shlex.quote(str(run_dir))}")
