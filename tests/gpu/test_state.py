"""What an eager run keeps on the GPU, across a resume, a tool or a file."""

import warnings

import pytest
import torch
from torch import nn, optim

import torchpipe as tp
from tests.gpu.helpers import Reader, assert_resumes_exactly, folder, sequences, training
from tests.helpers import assert_same_weights, learn, noisy_net, plain_net, run, samples, sgd, step

pytestmark = pytest.mark.cuda

OPTIMIZERS = {
    "AdamW": (optim.AdamW, {}),
    "fused AdamW": (optim.AdamW, {"fused": True}),
    "capturable AdamW": (optim.AdamW, {"capturable": True}),
    "fused SGD": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "fused": True}),
    **{
        kind.__name__: (kind, {})
        for kind in (optim.NAdam, optim.RAdam, optim.ASGD, optim.Adagrad, optim.Adafactor, optim.Rprop)
    },
}


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_from_before_the_move_resumes_exactly(name, precision, tmp_path):
    def build():
        (kind, options), net = OPTIMIZERS[name], nn.Sequential(nn.Dropout(0.2), plain_net())
        feed = tp.Feed(samples(64), 8, shuffle=True, device="cuda")
        return net, training(net, kind(net.parameters(), **options), feed, precision=precision, accumulate=2)

    assert_resumes_exactly(build, tmp_path)


@pytest.mark.parametrize("flag", ["fused", "capturable"])
def test_a_learning_rate_on_the_gpu_is_there_after_a_resume(flag, tmp_path):
    for epochs in (1, 2):
        net = plain_net().to("cuda")
        optimizer = optim.AdamW(net.parameters(), torch.tensor(0.02, device="cuda"), **{flag: True})
        run(training(net, optimizer, tp.Feed(samples(), 10)), epochs=epochs, run_dir=folder(tmp_path))
    assert optimizer.param_groups[0]["lr"].device.type == "cuda"
    assert optimizer.state[net[0].weight]["step"] == 10


def test_a_source_that_draws_on_the_gpu_resumes_exactly(tmp_path):
    def draw():
        inputs = torch.randn(8, 6, device="cuda")
        return inputs, inputs[:, :3].argmax(1)

    def build():
        net, feed = plain_net(), tp.Feed(draw, seek="stateless", device="cuda")
        return net, tp.Epoch(step(device="cuda") ** learn(sgd(net)), net, feed, batches=20)

    assert_resumes_exactly(build, tmp_path)


def test_accumulators_and_an_average_resume_from_the_middle_of_a_pass(tmp_path):
    def outcome(name, fails_at=None):
        def may_fail(batch):
            if tp.context().step == fails_at:
                raise ConnectionError("mock")
            return batch

        net, pair = noisy_net(), tp.Select("predictions", "targets")
        ema = tp.EMA(net, 0.8)
        branches = tp.Split(
            learn(optim.AdamW(net.parameters()), accumulate=3) ** ema,
            tp.Select("loss") ** tp.Split(*(kind() ** tp.Log(kind.__name__) for kind in (tp.Mean, tp.Std, tp.Max))),
            pair ** tp.Accuracy() ** tp.Log("accuracy"),
            pair ** tp.Metric(lambda logits, _: logits.float().std()) ** tp.Log("spread"),
        )
        weighted = tp.Step(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), device="cuda", precision="bf16")
        epoch = tp.Epoch(
            tp.Lambda(may_fail) ** weighted**branches, net, tp.Feed(samples(64), 8, shuffle=True, device="cuda")
        )
        return dict(run(epoch, epochs=2, run_dir=folder(tmp_path / name, every=1))), ema.module.state_dict()

    with pytest.raises(ConnectionError):
        outcome("parts", fails_at=4)
    torch.testing.assert_close(outcome("parts"), outcome("whole"), rtol=0, atol=0)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("tool", [tp.check, tp.profile, tp.find_learning_rate])
def test_a_tool_leaves_no_trace_in_an_lstms_fp16_run(tool, place):
    def trained(before):
        torch.manual_seed(0)
        net, feed = Reader().to(place), tp.Feed(sequences(), 8, device="cuda")
        epoch = training(net, optim.Adagrad(net.parameters()), feed, precision="fp16")
        with warnings.catch_warnings(action="ignore"):
            before(epoch)
        assert net.head.weight.device.type == place
        run(epoch)
        return net

    assert_same_weights(trained(tool), trained(lambda _: None))


@pytest.mark.filterwarnings("error:RNN module weights are not part")
def test_the_average_of_an_lstm_runs_without_packing_its_weights_again():
    net, inputs = Reader().to("cuda").eval(), sequences()[0].to("cuda")
    torch.testing.assert_close(tp.EMA(net, 0.9).module(inputs), net(inputs))


@pytest.mark.parametrize("name", ["net.pt", "net.safetensors"])
def test_an_lstms_weights_are_saved_and_loaded(name, tmp_path):
    if name.endswith("safetensors"):
        pytest.importorskip("safetensors")
    net, other = Reader().to("cuda"), Reader().to("cuda")
    tp.models.save_weights(net, tmp_path / name)
    tp.models.load_weights(other, tmp_path / name)
    assert_same_weights(other, net)


@pytest.mark.filterwarnings("ignore")
def test_an_lstm_is_exported_and_predicts_and_stays_on_the_gpu(tmp_path):
    net, inputs = Reader().to("cuda"), sequences(4)[0]
    tp.export.torchscript(net, inputs.to("cuda"), tmp_path / "net.ts")
    predictions = tp.predict(net, inputs, batch_size=2)
    torch.testing.assert_close(predictions.cpu(), net(inputs.to("cuda")).cpu(), rtol=0, atol=1e-3)
    assert (tmp_path / "net.ts").exists() and net.head.weight.device.type == "cuda"
