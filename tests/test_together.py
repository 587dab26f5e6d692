"""Features drawn at random and used together, against the plain loop and the unbroken run."""

import contextlib
import copy
import itertools
import signal
import tempfile

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, noisy_net, report, samples, without_generated_kernels
from tests.state.scenario import at_calls

EPOCHS, COUNT, BATCH = 2, 29, 6
DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}

features = st.fixed_dictionaries(
    {
        "accumulate": st.integers(1, 3),
        "precision": st.sampled_from(list(DTYPES)),
        "clip": st.booleans(),
        "ema": st.booleans(),
        "workers": st.sampled_from([0, 0, 2]),
        "windows": st.sampled_from([None, 2, 3]),
        "compile": st.sampled_from([False, False, False, True]),
    }
)
everything = {
    "accumulate": 2,
    "precision": "bf16",
    "clip": True,
    "ema": True,
    "workers": 2,
    "windows": 3,
    "compile": True,
}


def jitter(sample):
    return sample[0] + 0.1 * torch.randn(6), sample[1]


def parts(workers, seed=0):
    net = noisy_net(seed)
    opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    feed = tp.Feed(samples(COUNT), BATCH, shuffle=True, seed=3, transform=jitter, workers=workers)
    return net, opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.9), feed


def by_hand(accumulate, precision, clip, ema, windows, **_):
    net, opt, scheduler, feed = parts(workers=0)
    average, scaler = copy.deepcopy(net), torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    endless = itertools.chain.from_iterable(itertools.repeat(feed))
    for _ in range(EPOCHS):
        data = list(itertools.islice(endless, windows * accumulate) if windows else feed)
        for start in range(0, len(data), accumulate):
            window = data[start : start + accumulate]
            opt.zero_grad()
            for x, y in window:
                with torch.autocast("cpu", DTYPES[precision], enabled=precision is not None):
                    loss = nn.functional.cross_entropy(net(x), y)
                scaler.scale(loss * len(y) / sum(len(batch[1]) for batch in window)).backward()
            scaler.unscale_(opt)
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scale = scaler.get_scale()
            scaler.step(opt), scaler.update()
            if scaler.get_scale() >= scale:
                scheduler.step()
                with torch.no_grad():
                    [mean.lerp_(weight, 0.25) for mean, weight in zip(average.parameters(), net.parameters())]
                    [copied.copy_(buffer) for copied, buffer in zip(average.buffers(), net.buffers())]
    return nn.ModuleList([net, average] if ema else [net])


def build(probe, folder, accumulate, precision, clip, ema, workers, windows, compile, seed=0):
    net, opt, scheduler, feed = parts(workers, seed)
    step, average = tp.Step(nn.CrossEntropyLoss(), precision=precision), tp.EMA(net, 0.75)
    learning = learn(opt, *[tp.ClipGrad(0.5)] * clip, accumulate=accumulate)
    learning = tp.Pipeline(learning, tp.Schedule(scheduler), *[average] * ema)
    batches = windows and windows * accumulate
    train = tp.Epoch(step ** tp.Split(learning, report(), probe), net, feed, batches=batches, compile=compile)
    valid = tp.Epoch(step ** tp.Split(report(), probe), average.module if ema else net, feed, compile=compile)
    run_dir = folder and tp.RunDir(folder, resume=True, source=False)
    loop = tp.Loop(train, valid, epochs=EPOCHS, run_dir=run_dir, progress=False)
    return loop, nn.ModuleList([net, average.module] if ema else [net])


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@settings(max_examples=20)
@given(features, st.integers(1, 14))
@example(everything, 3)
def test_any_features_with_any_stop_point(options, stop):
    with contextlib.nullcontext() if options == everything else without_generated_kernels():
        assert_as_by_hand_and_resumes(options, stop)


def assert_as_by_hand_and_resumes(options, stop):
    unbroken, expected = build(lambda _: None, None, **options)
    unbroken.run()
    # Half precision rounds a loss that is weighted in another order differently.
    assert_same_weights(expected, by_hand(**options), {None: 1e-4, "fp16": 3e-3, "bf16": 3e-2}[options["precision"]])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(KeyboardInterrupt):
            build(at_calls({stop}, lambda: signal.raise_signal(signal.SIGINT)), folder, **options)[0].run()
        signal.signal(signal.SIGINT, earlier)
        # From other weights, so that only the checkpoint can lead to the unbroken result.
        resumed, modules = build(lambda _: None, folder, seed=1, **options)
        assert dict(resumed.run()) == dict(unbroken.history)
    assert_same_weights(modules, expected)
