"""A language model on an endless stream.

`batches=` cuts the stream into epochs. Each batch is weighted by its real tokens, so four accumulated batches have
the gradient of one batch of 32 sentences, and the logged loss is a mean per token. Kill the script at any moment and
start it again: it resumes from the last checkpoint. The stream's `state_dict` lets it jump to its position; without
one, the Feed reads the stream again up to there.
"""


import torch
import torch.nn.functional as F
from torch import nn

import torchpipe as tp

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


class Sentences(torch.utils.data.IterableDataset):
    """Counts upwards from a random token, for a random length, for ever."""

    def __init__(self):
        self.random = torch.Generator().manual_seed(0)

    def __iter__(self):
        while True:
            first, length = torch.randint(3, 20, (2,), generator=self.random).tolist()
            tokens = torch.arange(first, first + length) % 32
            yield {"tokens": tokens[:-1], "next": tokens[1:]}

    def state_dict(self):
        return {"random": self.random.get_state()}

    def load_state_dict(self, state):
        self.random.set_state(state["random"])


def pad(samples):
    return tp.data.pad_collate(samples, value={"next": -100})


def next_token_loss(net, batch):
    return F.cross_entropy(net(batch["tokens"]).transpose(1, 2), batch["next"])


net = nn.Sequential(nn.Embedding(32, 16), nn.Dropout(0.1), mlp(16, 32))
opt = torch.optim.AdamW(net.parameters(), lr=0.01)
cosine = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total))
learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.ClipGrad(1.0) ** tp.Optimize(opt, accumulate=4) ** cosine

train = tp.Epoch(
    tp.Step(forward=next_token_loss) ** tp.Split(learn, tp.Mean() ** torch.exp ** tp.Log("perplexity")),
    net,
    tp.Feed(Sentences(), 8, collate=pad),
    batches=40,
)
history = tp.Loop(train, epochs=5, run_dir=tp.RunDir("runs/language", resume=True, every=8)).run()
