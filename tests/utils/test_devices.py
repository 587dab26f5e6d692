"""Training and resuming off the CPU: on a simulated device, and on CUDA where there is one."""

import copy
import signal
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.data import DataLoader

import torchpipe as tp
from tests import simulated_device
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, report, run, samples, sgd, step
from tests.state.scenario import at_calls
from torchpipe.utils import devices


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
    # Each update of an optimizer that is not fused has its gradients checked. Logged values are read twice a second.
    assert reads[0] > 10 and reads[0] + 100 <= reads[1] < 110 + 40
    check_resume(sim.device, plain_net)
    check_mean_of_a_number_and_then_tensors(sim.device)
    check_a_learning_rate_that_is_a_tensor_stays_on_its_device(sim.device)


def check_mean_of_a_number_and_then_tensors(device):
    def penalty(module, sample):
        return 0.0 if tp.context().batch == 0 else module(sample[0]).sum() * 0 + 4

    chain = tp.Step(forward=penalty, device=device) ** tp.Mean() ** tp.Log("penalty")
    assert tp.Epoch(chain, plain_net(), tp.Feed(samples(32), 8)).run()["penalty"] == 3


def check_a_learning_rate_that_is_a_tensor_stays_on_its_device(device):
    def loop_and_optimizer():
        net = plain_net().to(device)
        optimizer = sgd(net, torch.tensor(0.1, device=device))
        return tp.Loop(tp.Epoch(step() ** learn(optimizer), net, batches())), optimizer

    (first, _), (second, optimizer) = loop_and_optimizer(), loop_and_optimizer()
    second.load_state_dict(first.state_dict())
    assert optimizer.param_groups[0]["lr"].device.type == torch.device(device).type


def a_pinned_buffer_is_refilled_only_after_its_copy():
    devices.ASYNC_COPY_DEVICES.add(simulated_device.NAME)
    sim = simulated_device.install()
    buffer = torch.zeros(4).pin_memory()
    sim.reset()

    class Source:
        def __iter__(self):
            for number in range(3):
                sim.runtime.note("refill")
                yield buffer.fill_(number)

    step = tp.Step(forward=lambda _, sample: sim.runtime.note("forward"), device=sim.device)
    tp.Epoch(step, nn.Identity(), Source()).run()
    assert [call[0] for call in sim.calls] == ["refill", "copy", "record_event", "forward", "synchronize event"] * 3
    assert not sim.blocking_copies
    tp.To(sim.device)(buffer)  # nothing would wait for this copy
    assert sim.blocking_copies == 1


def collate_may_refill_a_tensor_while_batches_are_prefetched():
    sim, buffer = simulated_device.install(), torch.zeros(1 << 18)

    def collate(rows):
        return buffer.fill_(rows[0])

    for data in (
        {"source": range(6), "batch_size": 1, "collate": collate},
        {"source": DataLoader(range(6), collate_fn=collate)},
    ):
        with mock.patch("torchpipe.data.transfer.in_threads", lambda fn, jobs, *_: (fn(job) for job in list(jobs))):
            assert [batch[0].item() for batch in tp.Feed(**data, device=sim.device)] == list(range(6))


def workers_under_another_default_device():
    data = samples(32)
    torch.set_default_device("meta")
    assert len(list(tp.Feed(data, 8, shuffle=True, workers=1, transform=copy.copy))) == 4


def test_on_a_simulated_device():
    simulated_device.run(
        simulated,
        a_pinned_buffer_is_refilled_only_after_its_copy,
        collate_may_refill_a_tensor_while_batches_are_prefetched,
        workers_under_another_default_device,
    )


def test_bceloss_under_cudas_autocast_is_refused_with_the_repair():
    def forward(module, sample):
        torch.set_autocast_enabled("cuda", True)
        try:
            with FakeTensorMode():
                functional.binary_cross_entropy(*[torch.empty(2, device="cuda")] * 2)
        finally:
            torch.set_autocast_enabled("cuda", False)

    with pytest.raises(tp.PipelineError, match="BCEWithLogitsLoss"):
        tp.Step(forward=forward, precision="bf16")(plain_net(), batches()[0])


def test_accuracy_sees_shifted_labels_where_log_probabilities_have_16_bits():
    class NextToken(nn.Module):
        def forward(self, input_ids, labels):
            logits = (functional.one_hot((input_ids + 1) % 50, 50) * 2 + torch.rand(50) / 2).bfloat16()
            as_on_cuda = logits[:, :-1].flatten(0, 1).log_softmax(-1).float()
            return {"loss": functional.nll_loss(as_on_cuda, labels[:, 1:].flatten()), "logits": logits}

    ids = torch.arange(24).view(4, 6)
    scores = tp.evaluate(NextToken(), [{"input_ids": ids, "labels": ids}], metrics={"accuracy": tp.Accuracy()})
    assert scores["accuracy"] == 1


def test_the_average_of_an_lstm_is_flattened_for_cudnn(monkeypatch):
    net, flattened = nn.Sequential(nn.LSTM(2, 2)), []
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda layer: flattened.append(layer))
    assert tp.EMA(net, 0.9).module[0] in flattened


@pytest.mark.cuda
def test_on_cuda():
    check_equals_cpu("cuda")
    check_resume("cuda", noisy_net)
    check_mean_of_a_number_and_then_tensors("cuda")
    check_a_learning_rate_that_is_a_tensor_stays_on_its_device("cuda")
