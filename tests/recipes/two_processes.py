"""Run alone by test_recipes.py, and on two ranks."""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchpipe as tp


def results(batch_size):
    tp.seed(0)
    net, x, y, seen = nn.Linear(4, 3), torch.randn(25, 4), torch.randint(3, (25,)), []
    optimizer, criterion = torch.optim.SGD(net.parameters(), 0.1), {"entropy": nn.CrossEntropyLoss()}
    options = {"criterion": criterion, "batch_size": batch_size, "device": "cpu"}
    tp.fit(net, (x, y), optimizer=optimizer, epochs=2, progress=False, **options)
    with net.register_forward_hook(lambda module, inputs, output: seen.append(len(output))):
        predictions = tp.predict(net, x, batch_size=batch_size)
    return {
        "seen": sum(seen),
        "predictions": predictions,
        "loader": tp.predict(net, DataLoader(x, batch_size)),
        "one sample": tp.predict(net, x[:1]),
        "stream": torch.cat(list(tp.predict(net, x, batch_size=batch_size, stream=True))),
        "scores": {
            name: torch.tensor(value)
            for name, value in tp.evaluate(net, (x, y), metrics={"accuracy": tp.Accuracy()}, **options).items()
        },
    }


if __name__ == "__main__":
    torch.save(results(batch_size=4), os.path.join(sys.argv[1], f"{os.environ['RANK']}.pt"))
