"""Training and resuming off the CPU: on a simulated device, and on CUDA where there is one."""

import signal
import tempfile

import pytest
import torch

import torchpipe as tp
from tests import simulated_device
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, report, run, samples, sgd, step
from tests.state.scenario import at_calls


def build(device, net, probe=lambda _: None, **options):
    opt, ema = sgd(net, momentum=0.9), tp.EMA(net, 0.5)
    update = learn(opt, tp.ClipGrad(1.0), accumulate=2) ** ema ** tp.Log("now")
    spread = tp.Select("predictions") ** tp.Collect() ** torch.std ** tp.Log("spread")
    train = tp.Epoch(step(device=device) ** tp.Split(update, report(), spread, probe), net, tp.Feed(samples(), 8))
    valid = tp.Epoch(step() ** report(), ema.module, batches()) ** tp.Select("loss") ** tp.EarlyStop(5, restore=net)
    return tp.Loop(train, valid, epochs=2, progress=False, **options)


def on_cpu(net):
    return {key: value.cpu() for key, value in net.state_dict().items()}


def check_resume(device, make_net):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    history = build(device, unbroken := make_net()).run()
    with tempfile.TemporaryDirectory() as folder:
        run_dir = tp.RunDir(folder, resume=True)
        with pytest.raises(KeyboardInterrupt):
            build(device, make_net(), at_calls({10}, lambda: signal.raise_signal(signal.SIGINT)), run_dir=run_dir).run()
        resumed = make_net(1)
        assert dict(build(device, resumed, run_dir=run_dir).run()) == dict(history)
    assert resumed[0].weight.device.type == torch.device(device).type
    assert_same_weights(on_cpu(resumed), on_cpu(unbroken))


def check_equals_cpu(device):
    histories = [dict(build(each, plain_net()).run()) for each in (device, "cpu")]
    torch.testing.assert_close(*histories, rtol=1e-4, atol=1e-4)


def simulated():
    sim = simulated_device.install()
    check_equals_cpu(sim.device)
    reads = []
    for count in (10, 110):
        net = plain_net()
        sim.reset()
        run(
            tp.Epoch(
                step(device=sim.device) ** tp.Split(learn(sgd(net)) ** tp.Log("now"), report()), net, batches(count)
            )
        )
        reads.append(sim.host_reads)
    assert 0 < reads[0] <= reads[1] < 40  # logged values are also read twice a second
    check_resume(sim.device, plain_net)


def test_on_a_simulated_device():
    simulated_device.run(simulated)


@pytest.mark.cuda
def test_on_cuda():
    check_equals_cpu("cuda")
    check_resume("cuda", noisy_net)
