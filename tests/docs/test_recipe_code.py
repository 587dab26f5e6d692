"""The code that tp.recipes.as_code writes can be pasted, and trains as fit does."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, executed, noisy_net, samples, sgd


def own_step(net, batch):
    logits = net(batch[0])
    return F.cross_entropy(logits, batch[1]), logits, batch[1]


def without_loss(net, batch):
    return None, net(batch[0]), batch[1]


def errors(logits, targets):
    return (logits.argmax(1) != targets).sum()


def noisy(results):
    """Outside Evaluating, this would move training's random numbers."""
    return results["valid/loss"] + torch.rand(()).item()


OPTIONS = {
    "plain": lambda opt: {},
    "no validation": lambda opt: {"valid": None, "train": batches(), "epochs": None, "updates": 7, "restore": True},
    "batching": lambda opt: {"batch_size": 8, "drop_last": True, "accumulate": 2, "validate_every": 2, "size": len},
    "numbers": lambda opt: {"clip": float("inf"), "patience": np.int64(2), "delta": np.float64(0.1), "device": None},
    "precision": lambda opt: {"precision": "bf16", "device": torch.device("cpu"), "skip_spikes": True},
    "criteria": lambda opt: {"criterion": {"hard": F.cross_entropy, "soft": nn.CrossEntropyLoss(label_smoothing=0.2)}},
    "metrics": lambda opt: {
        "metrics": {"accuracy": tp.Accuracy(), "errors": errors},
        "valid_metrics": {"top": tp.Select(0) ** tp.Max()},
        "monitor": "valid/errors",
        "mode": "min",
        "save": "kept.pt",
    },
    "factory": lambda opt: {"scheduler": lambda total: lr_scheduler.CosineAnnealingLR(opt, total)},
    "per epoch": lambda opt: {"scheduler": lr_scheduler.StepLR(opt, 1), "schedule_on": "epoch", "validate_every": 1},
    "plateau": lambda opt: {"scheduler": lr_scheduler.ReduceLROnPlateau(opt, patience=0, threshold=0.5)},
    "step class": lambda opt: {"step": tp.Step, "valid_step": tp.recipes.Supervised},
    "step functions": lambda opt: {
        "criterion": None,
        "step": own_step,
        "valid_step": without_loss,
        "valid_metrics": {"errors": errors},
    },
    "after": lambda opt: {"after": [noisy, noisy ** tp.Log("noisy"), tp.StopAfter(600)], "patience": 5},
    "path": lambda opt: {"run_dir": "run", "patience": 5, "hparams": {"lr": 0.1}, "loggers": [tp.loggers.CSV("a.csv")]},
    "RunDir": lambda opt: {"run_dir": tp.RunDir("run"), "patience": 5, "after": noisy},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_pasted_code_trains_as_fit_does(name, tmp_path, monkeypatch):
    def arguments(folder):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        net = noisy_net()
        usual = {"module": net, "train": samples(), "valid": samples(10, 2), "criterion": nn.CrossEntropyLoss()}
        return usual | {"optimizer": (opt := sgd(net)), "epochs": 3, "progress": False} | OPTIONS[name](opt)

    def files():
        return sorted(str(path) for path in Path().rglob("*") if path.suffix in (".pt", ".csv"))

    fitted = arguments("fit")
    history, written = tp.fit(**fitted), files()
    code = tp.recipes.as_code(**arguments("code"))
    build = executed(f"import torchpipe as tp\n{code}").build
    given = arguments("pasted")
    pasted = build(**{name: given[name] for name in inspect.signature(build).parameters}).run()
    assert_same_weights(given["module"], fitted["module"])
    assert dict(pasted) == dict(history) and files() == written
