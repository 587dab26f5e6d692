"""Runs that go wrong: ``python -m benchmarks.faults [soak] [cost] [healthy]``.

soak plants 200 faults, and checks the files, the explanations and the weights. cost times the guard against non-finite
gradients. healthy counts the updates that SkipSpikes drops where nothing is wrong.
"""

import argparse
import collections
import contextlib
import copy
import functools
import io
import itertools
import math
import random
import runpy
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import distributed, nn
from torch.nn import functional

import torchpipe as tp
from benchmarks import contenders, fashion, measuring
from torchpipe import demo
from torchpipe.compile.compiled_step import CompiledStep
from torchpipe.core.finite_guard import FiniteGuard
from torchpipe.core.journal import recording
from torchpipe.utils.nested import tensors

ROOT = Path(__file__).parents[1]
UPDATES, BATCH, WINDOW, WIDTH = 48, 8, 32, 16
INPUTS, DOSES, TARGETS = range(3)
# Each fault: the part of the sample, the column there, its value, and the layer to blame. None is the loss.
FAULTS = [
    (INPUTS, None, math.nan, "first"),
    (INPUTS, None, math.inf, "first"),
    (INPUTS, None, -math.inf, "first"),
    (DOSES, 0, 0.0, "log"),
    (DOSES, 0, -1.0, "log"),
    (DOSES, 1, 0.0, "sqrt"),  # the loss is finite
    (DOSES, 1, -1.0, "sqrt"),
    (TARGETS, None, 1e30, None),
    (TARGETS, None, 1e6, "largest"),  # the gradient is finite
    (TARGETS, None, -1e4, "largest"),
]


class Dosed(nn.Module):
    """A function of a positive number that it learns, times a dose that comes with the sample."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(WIDTH, 1)

    def forward(self, features, dose):
        return self.function(self.linear(features).sigmoid() * dose)


class Net(nn.Module):
    def __init__(self, body, features=lambda output: output):
        super().__init__()
        self.body, self.features = body, features
        self.log, self.sqrt, self.head = Dosed(torch.log), Dosed(torch.sqrt), nn.Linear(WIDTH, 3)

    def forward(self, x, doses):
        features = self.features(self.body(x))
        return self.head(features) + self.log(features, doses[:, :1]) + self.sqrt(features, doses[:, 1:])


def mlp(dropout):
    layers = nn.Linear(12, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(dropout), nn.Linear(WIDTH, WIDTH)
    return Net(nn.Sequential(*layers)), (12,), "body.0"


def lstm(dropout):
    return Net(nn.LSTM(4, WIDTH, batch_first=True), lambda output: output[0].mean(1)), (5, 4), "body"


def transformer(dropout):
    body = nn.Sequential(nn.Linear(4, WIDTH), nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout, batch_first=True))
    return Net(body, lambda output: output.mean(1)), (5, 4), "body.0"


def resnet(dropout):
    from torchvision.models.resnet import BasicBlock, ResNet

    body = ResNet(BasicBlock, [1, 1, 1, 1])
    body.layer2 = body.layer3 = body.layer4 = nn.Identity()
    body.fc = nn.Linear(64, WIDTH)
    return Net(body), (3, 12, 12), "body.conv1"


def vit(dropout):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    body = ViTModel(ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=dropout, **sizes))
    return Net(body, lambda output: output.pooler_output), (3, 8, 8), "body.embeddings.patch_embeddings.projection"


MODELS = {each.__name__: each for each in (mlp, lstm, transformer, resnet, vit)}


def loss_of(net, batch):
    return functional.mse_loss(net(batch[INPUTS], batch[DOSES]), batch[TARGETS])


def of_all_ranks(value):
    values = [value] * tp.distributed.world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


class Fault(NamedTuple):
    update: int
    sample: int
    part: int
    column: int
    value: float
    layer: str | None


class Trial:
    """One model and one data set with each of the FAULTS. One run stops at them, and another skips them."""

    def __init__(self, model, compile, seed, folder):
        self.compile, self.seed, self.folder = compile, seed, Path(folder, f"{model}-{seed}")
        self.counts, processes = collections.Counter(), tp.distributed.world_size()
        torch.manual_seed(seed)
        # The plain loop draws the same random numbers only as an eager run in one process.
        self.net, shape, first = MODELS[model](0.0 if compile or processes > 1 else 0.1)
        count = UPDATES * BATCH * processes
        self.clean = torch.randn(count, *shape), torch.rand(count, 2) + 1, torch.randn(count, 3)
        self.batches = list(self.feed(lambda rows: rows))
        by_rank, rng = of_all_ranks([rows.tolist() for rows in self.batches]), random.Random(seed)
        spikes = rng.sample(range(WINDOW, UPDATES), 2)
        others = rng.sample([each for each in range(UPDATES) if each not in spikes], len(FAULTS) - 2)
        self.faults = []
        for update, (part, column, value, layer) in zip(others + spikes, FAULTS):
            column = rng.randrange(self.clean[part][0].numel()) if column is None else column
            sample = rng.choice(rng.choice(by_rank)[update])
            self.faults.append(Fault(update, sample, part, column, value, first if layer == "first" else layer))
        self.faults.sort()

    def feed(self, read):
        """It holds only the samples' numbers, so a relaunch carries on after a sample is mended, as with files."""
        return tp.Feed(torch.arange(len(self.clean[0])), BATCH, shuffle=True, seed=self.seed, batch_transform=read)

    def spoiled(self, faults):
        data = copy.deepcopy(self.clean)
        for fault in faults:
            data[fault.part][fault.sample].view(-1)[fault.column] = fault.value
        return data

    def learner(self):
        net = copy.deepcopy(self.net)
        torch.manual_seed(self.seed)
        return net, torch.optim.SGD(net.parameters(), 0.003, momentum=0.9)

    def loop(self, name, data, *on_gradients):
        net, optimizer = self.learner()
        learn = tp.Pipeline(tp.ZeroGrad(optimizer), tp.Backward(), *on_gradients, tp.Optimize(optimizer))
        chain = tp.Step(forward=loss_of) ** learn ** tp.EMA(net, 0.9)
        run_dir = tp.RunDir(self.folder / name, resume=True, every=6, keep=99, source=False)
        epoch = tp.Epoch(chain, net, self.feed(lambda rows: [part[rows] for part in data]), compile=self.compile)
        return net, tp.Loop(epoch, epochs=1, run_dir=run_dir, progress=False)

    def judge(self, fault, found, layer):
        is_right = (found.update, found.samples, found.layer) == (fault.update, [fault.sample], layer)
        self.counts.update({"faults": 1, "right": is_right, "blamed on the data": found.cause == "data"})
        if not is_right and tp.distributed.rank() == 0:
            print(f"  wrong: {fault}, in {layer!r}: {found}")

    def stop_and_mend(self):
        """After each error, mend that sample and relaunch."""
        faults = [fault for fault in self.faults if fault.layer != "largest"]
        for mended, fault in enumerate(faults):
            _, loop = self.loop("stops", self.spoiled(faults[mended:]))
            try:
                loop.run()
            except tp.NonFiniteError as error:
                self.judge(fault, error.explanation, fault.layer)
            else:
                raise AssertionError(f"{fault} has raised nothing.")

    def skip(self):
        data = self.spoiled(self.faults)
        net, loop = self.loop("skips", data, tp.SkipSpikes(window=WINDOW))
        loop.run()
        expected, largest = self.plain_loop(data)
        error = max((net.state_dict()[name] - each).abs().max().item() for name, each in expected.items())
        self.counts.update({"runs": 1, "equal": error < 1e-4, "bit for bit": error == 0})
        for fault in self.faults:
            if fault.layer == "largest":
                self.judge(fault, tp.explain(loop, fault.update), largest[fault.update])

    def plain_loop(self, data):
        """Its weights without the faults' batches, and for each of those the layer with the largest gradient."""
        (net, optimizer), largest = self.learner(), {}
        for update, rows in enumerate(self.batches):
            is_bad = any(fault.update == update for fault in self.faults)
            model = copy.deepcopy(net) if is_bad else net
            model.zero_grad()
            loss_of(model, [part[rows] for part in data]).backward()
            for parameter in model.parameters() if tp.distributed.world_size() > 1 else ():
                distributed.all_reduce(parameter.grad.div_(tp.distributed.world_size()))
            if is_bad:
                name, _ = max(model.named_parameters(), key=lambda each: each[1].grad.abs().max())
                largest[update] = name.rpartition(".")[0]
            else:
                optimizer.step()
        return net.state_dict(), largest

    def read_checkpoints(self):
        for path in self.folder.glob("*/checkpoints/*.pt"):
            is_finite = all(each.isfinite().all() for each in tensors(torch.load(path, weights_only=True)))
            self.counts.update({"checkpoints": 1, "finite": is_finite})


def trials(options, folder):
    torch.set_num_threads(1)
    total, processes = collections.Counter(), tp.distributed.world_size()
    for number, (compile, model) in enumerate(itertools.product(options.compile, options.models)):
        trial = Trial(model, compile, options.seed * 1000 + processes * 100 + number, folder)
        with measuring.fall_backs() as messages:
            trial.stop_and_mend()
            trial.skip()
        if tp.distributed.rank() == 0:
            trial.read_checkpoints()
            mode = "compiled" if compile else "eager"
            print(f"{model:12}{mode:9}{processes} process(es): {dict(trial.counts)}", *messages, flush=True)
        total.update(trial.counts)
    return total


def soak(options):
    total = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(trials, options, folder)
        for processes in options.processes:
            total.update(work() if processes == 1 else tp.distributed.launch(work, processes))
    print(dict(total))
    for what, part, whole, target in [
        ("finite checkpoints", "finite", "checkpoints", 100),
        ("right update, sample and layer", "right", "faults", 95),
        ("runs that skip, equal to the plain loop", "equal", "runs", 100),
    ]:
        print(measuring.verdict(what, 100 * total[part] / total[whole], "at least", target, "%"))


class Switch:
    """Turns the guard on and off between batches, in the order on, off, off, on, and times each batch.

    Off means no check of the gradients, no copy of the buffers, no record of the batch, and a graph without their norm.
    """

    def __init__(self):
        self.is_on, self.marks = True, []

    def next_batch(self, data):
        self.is_on = len(self.marks) % 4 in (0, 3)
        self.marks.append(time.process_time())
        return data

    def criterion(self, predictions, targets):
        """It reads ``is_on``, so that a compiled Step has a graph for each value."""
        return functional.cross_entropy(predictions, targets) if self.is_on in (True, False) else None

    def either(self, owner, name, off=lambda *_: None):
        on = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **options: (on if self.is_on else off)(*args, **options))

    @contextlib.contextmanager
    def installed(self):
        def switched(update, node, call):
            recorded = recording(update, node, call)
            return lambda data: (recorded if self.is_on else call)(data)

        record = mock.patch("torchpipe.core.plan.recording", switched)
        norm = self.either(CompiledStep, "_gives_norm", lambda _: False)
        with record, norm, self.either(FiniteGuard, "check"), self.either(FiniteGuard, "begin_batch"):
            yield

    def pairs(self):
        """The seconds of neighbouring batches, with the guard and without."""
        times = [later - earlier for earlier, later in itertools.pairwise(self.marks)]
        return [*zip(times[0::4], times[1::4]), *zip(times[3::4], times[2::4])]


def cost(options):
    data, _ = fashion.generated((100 * contenders.BATCH, 1))
    cases = [("MLP", contenders.mlp, 40, 5), ("CNN", contenders.cnn, 6, 1)]
    cases = [case for case in cases if case[0] in options.timed]
    for (name, make, passes, target), compile in itertools.product(cases, options.compile):
        net, switch = make(), Switch()
        optimizer = torch.optim.Adam(net.parameters(), 1e-4)
        learn = tp.Select("loss") ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer)
        chain = tp.Step(switch.criterion) ** learn ** tp.Lambda(switch.next_batch)
        epoch = tp.Epoch(chain, net, tp.Feed(data, contenders.BATCH, shuffle=True), compile=compile)
        with switch.installed():
            tp.Loop(epoch, epochs=2 + passes, progress=False).run()
        del switch.marks[:200]  # the warm-up, after which both graphs are compiled
        percents = [100 * (on / off - 1) for on, off in switch.pairs()]
        low, median, high = statistics.quantiles(percents)
        step = statistics.median(off for _, off in switch.pairs())
        what = f"{name}, {'compiled' if compile else 'eager'}, {1e3 * step:.2f} ms a step"
        error = 0.93 * (high - low) / len(percents) ** 0.5  # the standard error of a median
        print(measuring.verdict(what, median, "at most", target, "%"), f"(standard error {error:.2f})", flush=True)


@contextlib.contextmanager
def counting_drops(name):
    counts, judge = collections.Counter(), tp.SkipSpikes.op

    def op(self, parameters):
        result = judge(self, parameters)
        counts[result is tp.SKIP] += 1
        return result

    with mock.patch.object(tp.SkipSpikes, "op", op), contextlib.redirect_stdout(io.StringIO()):
        yield
    what = f"{name}: {counts[True]} of {counts.total():,}"
    print(measuring.verdict(what, 1000 * counts[True] / counts.total(), "at most", 1, " in 1,000"), flush=True)


def healthy(options):
    """The demo and the example run as they are, but for SkipSpikes with its defaults."""
    pretrain, backward = runpy.run_path(str(ROOT / "examples/pretrain_gpt.py"))["main"], tp.Backward
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(tp, "Backward", lambda: backward() ** tp.SkipSpikes()):
            for name, data, seeds in [
                ("digits", demo.hold_out(demo.digits(), 0.2), 5),
                ("spirals", demo.hold_out(demo.spirals(), 0.2), 3),
                ("Fashion-MNIST", fashion.load(), 1),
            ]:
                with counting_drops(f"demo, {name}"):
                    for seed in range(seeds):
                        torch.manual_seed(seed)
                        demo.train(*data, 25 if seeds > 1 else 8, tp.RunDir.new(folder))
        texts = {Path(folder, "prose.txt"): "docs/*.rst", Path(folder, "code.txt"): "torchpipe/*/*.py"}
        for path, pattern in texts.items():
            path.write_bytes(b"".join(each.read_bytes() for each in sorted(ROOT.glob(pattern))))
        with (
            counting_drops("pretrain_gpt.py"),
            mock.patch.object(tp, "fit", functools.partial(tp.fit, skip_spikes=True)),
        ):
            pretrain([*map(str, texts), "--out", f"{folder}/gpt", *options.gpt.split()])


def main():
    parts = {each.__name__: each for each in (soak, cost, healthy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--compile", nargs="+", default=[False, True], type=lambda word: bool(int(word)), help="0, 1")
    parser.add_argument("--processes", nargs="+", default=[1, 2], type=int)
    parser.add_argument("--seed", default=0, type=int)
    parser.add_argument("--timed", nargs="+", default=["MLP", "CNN"], choices=["MLP", "CNN"], help="for cost")
    parser.add_argument("--gpt", default="--width 64 --layers 2 --context 64", help="options for pretrain_gpt.py")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    torch.set_num_threads(1)
    warnings.simplefilter("error", tp.TorchpipeWarning)
    for name in options.parts:
        torch.manual_seed(options.seed)
        parts[name](options)


if __name__ == "__main__":
    main()
