"""Optuna, with pruning. It needs `pip install optuna`.

`after=` reports each validation. `TrialPruned` passes through `fit` unchanged, and torchpipe keeps nothing of a
trial that has ended. Loggers and a run folder take any exception for a failure. To have a pruned trial recorded as
stopped, call `tp.context().stop("pruned")` in `report`, and raise after `fit` if `history.stop_reason == "pruned"`.

The digits come with scikit-learn.
"""

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

import torchpipe as tp

tp.seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)


def mlp(inputs, width, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def objective(trial):
    net = mlp(64, trial.suggest_int("width", 8, 64), 10)
    opt = torch.optim.Adam(net.parameters(), trial.suggest_float("lr", 1e-4, 1e-1, log=True))

    def report(summaries):
        trial.report(summaries["valid/accuracy"], tp.context().epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    history = tp.fit(
        net, (x[:1500], y[:1500]), (x[1500:], y[1500:]), optimizer=opt, criterion=nn.CrossEntropyLoss(), epochs=4,
        batch_size=256, valid_metrics={"accuracy": tp.Accuracy()}, after=report, progress=False,
    )
    return history["valid/accuracy"][-1]


sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner()
study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
study.optimize(objective, n_trials=20)
print(study.best_params)
