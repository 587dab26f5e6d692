"""Cross-validation by hand. `tp.sweep` does this with a table, an ensemble and resuming.

The chains are built once. Their sums and EarlyStop's patience start blank in each new Loop. The model and the
optimizer are yours, so you reset them. The held-out fold also picks the epoch, so the scores are a little
optimistic.

The digits come with scikit-learn.
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchpipe as tp

torch.manual_seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def update(opt):
    return tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)


net = mlp(64, 10)
opt = torch.optim.Adam(net.parameters(), lr=0.02)
fresh_net, fresh_opt = copy.deepcopy((net.state_dict(), opt.state_dict()))

step = tp.Step(nn.CrossEntropyLoss())
learn = step ** tp.Select("loss") ** update(opt)
score = step ** tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")
stop = tp.Select("accuracy") ** tp.EarlyStop(patience=2, mode="max", restore=net)

folds = torch.randperm(len(x)) % 5
scores = []
for fold in range(5):
    net.load_state_dict(fresh_net)
    opt.load_state_dict(fresh_opt)
    held = folds == fold
    train = tp.Epoch(learn, net, tp.Feed((x[~held], y[~held]), 128, shuffle=True))
    valid = tp.Epoch(score, net, tp.Feed((x[held], y[held]), 512))
    history = tp.Loop(train, valid ** stop, epochs=20).run()
    scores.append(history.best("valid/accuracy", "max")[1])
print(scores)
