"""One test for each row of the README's table."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchpipe as tp
from tests.helpers import ROOT, assert_same_weights, code_blocks, executed, learn, plain_net, samples, sgd, step

README = ROOT / "README.rst"


def descend(net, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.cross_entropy(net(inputs), targets).backward()
        optimizer.step()


def test_each_row_has_a_test():
    table = README.read_text().partition("Beside Lightning and Trainer")[2].split("\n\n")[1]
    needs = re.findall(r"^(\w.*?)  ", table, re.MULTILINE)[1:]
    assert [f"test_{need.lower().replace(' ', '_')}" in globals() for need in needs] == [True] * 5


def test_the_example_ends_with_the_same_weights_after_a_kill(python):
    script = "".join(code_blocks(README)).replace("epochs=20", "epochs=3")
    python.code(script, killed_at=5 * 63 + 40)  # in the Loop's second epoch
    assert_same_weights(executed(script).net, executed(script.replace("runs/first", "runs/whole")).net)
    assert "resumed from" in Path("runs/first/log.txt").read_text()


def test_exact_resume(python):
    script = """
import sys
import torch
import torchpipe as tp

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 3))
opt = torch.optim.AdamW(net.parameters())
data = tp.Feed((torch.randn(80, 4), torch.randint(3, (80,))), 8, shuffle=True)
seen = 0

def counted(loss):
    global seen
    seen += 1
    print(seen, loss.item())
    return loss / seen

learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt) ** tp.Mean() ** tp.Log("loss")
train = tp.Epoch(tp.Step(torch.nn.CrossEntropyLoss()) ** tp.Select("loss") ** counted ** learn, net, data)
history = tp.Loop(train, epochs=2, run_dir=tp.RunDir(sys.argv[1], resume=True, every=1)).run()
print(history["train/loss"], net[1].weight.tolist())
"""
    python.code(script, "parts", killed_at=14)
    assert python.code(script, "parts").splitlines() == python.code(script, "whole").splitlines()[13:]


def test_explained_nans():
    class Log(nn.Module):
        def forward(self, inputs):
            return inputs.log()

    x, y = samples(32)
    x = x.abs()
    x[21, 3] = -2.0
    net, plain = (nn.Sequential(Log(), plain_net()) for _ in range(2))
    with pytest.raises(tp.NonFiniteError, match=r"Sample 21 .* layer '0'"):
        tp.Epoch(step() ** learn(sgd(net)), net, tp.Feed((x, y), 8)).run()
    descend(plain, sgd(plain), zip(x[:16].split(8), y[:16].split(8)))
    assert_same_weights(net, plain)


def test_any_batch_size():
    def has_little_memory(_, inputs):
        if len(inputs[0]) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory")

    net, plain, batches = plain_net(), plain_net(), [samples(64, seed) for seed in range(3)]
    net.register_forward_pre_hook(has_little_memory)
    tp.fit(net, batches, optimizer=sgd(net), criterion=nn.CrossEntropyLoss(), epochs=1, micro_batch="auto")
    descend(plain, sgd(plain), batches)
    assert_same_weights(net, plain, tolerance=1e-6)


def test_sweeps():
    batch, trained = samples(), []

    def build(lr):
        net = plain_net()
        after = tp.OnMain(lambda _: trained.append(lr))
        return tp.recipe(net, [batch], optimizer=sgd(net, lr), criterion=nn.CrossEntropyLoss(), epochs=2, after=after)

    tp.sweep(build, {"lr": [0.1]}, run_dir="grid")
    runs = tp.sweep(build, {"lr": [0.1, 0.5]}, run_dir="grid")
    assert trained == [0.1, 0.1, 0.5, 0.5]
    for lr, mean, logits in zip([0.1, 0.5], runs.table("train/loss")["mean"], runs.predict(batch[0]), strict=True):
        plain = plain_net()
        descend(plain, sgd(plain, lr), [batch])
        assert mean == pytest.approx(F.cross_entropy(plain(batch[0]), batch[1]).item())
        descend(plain, sgd(plain, lr), [batch])
        torch.testing.assert_close(logits, plain(batch[0]))


def test_compiled_update(python):
    """The example of the page on speed. Once compiled, a batch calls neither autograd nor the optimizer's step."""
    check = """
import copy

plain = copy.deepcopy(net)
plain_opt = torch.optim.AdamW(plain.parameters())
for inputs, targets in 2 * list(zip(x.split(64), y.split(64))):
    plain_opt.zero_grad()
    torch.nn.functional.cross_entropy(plain(inputs), targets).backward()
    plain_opt.step()

train.run()
with torch.profiler.profile() as profile:
    train.run()
names = [event.name for event in profile.events()]
assert names.count("aten::_fused_adamw_") == 8, set(names)
assert [name for name in names if name.startswith(("autograd::", "Optimizer.step"))] == []
torch.testing.assert_close(net.state_dict(), plain.state_dict())
"""
    python.code(code_blocks(ROOT / "docs/speed.rst")[0] + check)
