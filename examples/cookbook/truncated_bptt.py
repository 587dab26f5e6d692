"""Truncated backpropagation through time.

Each batch is the next 20 time steps of the same 16 series, so the Feed takes ready batches, in order. The Step
carries the hidden state from one to the next, and its `state_dict` puts that in checkpoints. Your own Steps are
never copied, so give a validation Epoch a `Carry` of its own. Several processes would get alternate chunks: give
each its own series instead, in a `Feed(chunks, sharded=True)`.
"""


import torch
import torch.nn.functional as F
from torch import nn

import torchpipe as tp

torch.manual_seed(0)


def update(opt):
    return tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)


class Carry(tp.Step):
    hidden = None

    def forward(self, net, batch):
        inputs, targets = batch
        outputs, hidden = net["rnn"](inputs, self.hidden if tp.context().batch else None)
        self.hidden = hidden.detach()
        return self.criterion(net["head"](outputs), targets)

    def state_dict(self):
        return {"hidden": self.hidden}

    def load_state_dict(self, state):
        self.hidden = state["hidden"]


noise = torch.randn(16, 400, 1)
echo = F.pad(noise, (0, 0, 2, -2))  # the input of two time steps ago
chunks = list(zip(noise.split(20, dim=1), echo.split(20, dim=1)))

net = nn.ModuleDict({"rnn": nn.RNN(1, 16, batch_first=True), "head": nn.Linear(16, 1)})
opt = torch.optim.Adam(net.parameters(), lr=0.01)

train = tp.Epoch(Carry(nn.MSELoss()) ** update(opt) ** tp.Mean() ** tp.Log("loss"), net, tp.Feed(chunks))
history = tp.Loop(train, epochs=6).run()
