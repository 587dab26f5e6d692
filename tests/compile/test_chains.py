"""compile=True works with the rest of a chain."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, sgd, training
from tests.helpers import update

STEP = tp.Step(functional.cross_entropy)


class PickLoss(tp.Select):
    def __init__(self):
        super().__init__("loss")


class DeclaredLoss(tp.Operation):
    traits = tp.Traits(is_opaque=False, selects=(0,))

    def forward(self, output):
        return output[0]


@pytest.mark.parametrize("select", [PickLoss(), DeclaredLoss(), tp.Select(a="targets", b="loss") ** tp.Select("b")])
def test_a_users_selection_keeps_the_joint_graph(select, monkeypatch):
    def run(compile):
        net = network()
        epoch = tp.Epoch(STEP**select ** update(sgd(net)), net, batches(), compile=compile)
        epoch.run()
        with monkeypatch.context() as patch:
            if compile:
                patch.delattr(torch.autograd, "backward")
            epoch.run()
        return net.state_dict()

    assert_as_eager(run)


def test_backward_needs_no_autograd_and_the_optimizer_no_python(monkeypatch):
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    epoch = training(net, True, optimizer)
    epoch.run()
    before = net[0].weight.clone()
    monkeypatch.delattr(torch.autograd, "backward")
    monkeypatch.delattr(torch.autograd, "grad")
    monkeypatch.delattr(torch.optim.Adam, "_init_group")
    epoch.run()
    assert not torch.equal(before, net[0].weight)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_uneven_accumulation_clipping_schedule_and_ema(reduction, device):
    def run(compile):
        net = network().to(device)
        optimizer, ema = torch.optim.AdamW(net.parameters(), 0.05), tp.EMA(net, 0.8)
        learning = tp.ZeroGrad(net) ** tp.Backward() ** tp.GradNorm() ** tp.ClipGrad(0.3) ** tp.Optimize(optimizer, 3)
        learning = learning ** tp.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)) ** ema
        step = tp.Step(nn.CrossEntropyLoss(reduction=reduction))
        kept = tp.Select("predictions") ** tp.Collect() ** tp.Log("kept")
        chain = step ** tp.Split(tp.Select("loss") ** learning, kept)
        epoch = tp.Epoch(chain, net, batches(8, 3, 0, 3, 8, 8, 3), compile=compile)
        return epoch.run(), epoch.run(), net.state_dict(), ema.module.state_dict()

    assert_as_eager(run, tolerance=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_precision_with_a_scaler_that_skips_its_first_steps(precision, device):
    def run(compile):
        net = network().to(device)
        step, scaler = tp.Step(functional.cross_entropy, precision=precision), torch.amp.GradScaler(device, 2.0**20)
        epoch = training(net, compile, step=step, data=batches(*[8] * 16), accumulate=2, scaler=scaler)
        return epoch.run(), net.state_dict(), scaler.get_scale()

    assert (assert_as_eager(run, tolerance=2e-3)[2] < 2**20) == (precision == "fp16")


def test_evaluation_is_compiled_and_leaves_training_alone(compiled):
    def run(compile):
        net = network(nn.BatchNorm1d(8), nn.Dropout(0.5))
        report = STEP ** tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")
        valid = tp.Epoch(report, net, batches(), compile=compile)
        history = tp.Loop(training(net, compile), valid, epochs=3, progress=False).run()
        return dict(history), net.state_dict(), torch.get_rng_state()

    assert_as_eager(run)
    assert len(compiled) == 2


def test_a_users_operator_may_make_the_loss(compiled):
    def run(compile):
        net = network()
        chain = STEP ** (lambda output: output.loss + output.predictions.square().mean()) ** update(sgd(net))
        tp.Epoch(chain, net, batches(), compile=compile).run()
        return net.state_dict()

    assert_as_eager(run)
    assert compiled


@pytest.mark.parametrize("operator_between", [False, True])
def test_a_head_that_the_loss_leaves_out_gets_no_gradient(operator_between):
    def run(compile):
        nets = nn.ModuleList([network(), network()])
        step = tp.Step(forward=lambda nets, sample: [net(sample[0]).square().mean() for net in nets])
        chain = step ** ((lambda losses: losses[0]) if operator_between else tp.Select(0)) ** update(sgd(nets))
        tp.Epoch(chain, nets, batches(), compile=compile).run()
        assert nets[1][0].weight.grad is None
        return nets.state_dict()

    assert_as_eager(run, warns="depend on different parameters" if operator_between else None)


def test_an_operator_before_the_step_is_trained_too(compiled):
    def run(compile):
        nets = nn.ModuleList([nn.Linear(4, 4), network()])
        chain = (lambda batch: (nets[0](batch[0]), batch[1])) ** STEP ** tp.Select(0) ** update(sgd(nets), accumulate=2)
        tp.Epoch(chain, nets[1], batches(), compile=compile).run()
        return nets.state_dict()

    assert_as_eager(run)
    assert compiled


def test_parameters_that_share_a_gradient_each_get_their_own():
    def run(compile):
        net = nn.ParameterList([torch.ones(4), torch.ones(4), torch.ones(4)])
        step = tp.Step(forward=lambda p, sample: ((p[0] + p[1]).dot(sample[0][0]) + p[2].sum(),))
        training(net, compile, step=step, accumulate=2).run()
        return net.state_dict()

    assert_as_eager(run)


@pytest.mark.parametrize("reuses_fakes", [False, True])
def test_a_gan(reuses_fakes, compiled):
    def run(compile):
        nets, kept = (nn.Linear(2, 4), network()), {"fakes": None}

        def judge(nets, sample):
            fakes = nets[0](torch.randn(8, 2))
            kept["fakes"] = fakes if reuses_fakes else None
            return nets[1](fakes.detach()).mean() - nets[1](sample[0]).mean()

        def forge(nets, sample):
            return -nets[1](kept["fakes"] if reuses_fakes else nets[0](torch.randn(8, 2))).mean()

        chain = tp.Split(tp.Step(forward=judge) ** update(sgd(nets[1])), tp.Step(forward=forge) ** update(sgd(nets[0])))
        tp.Epoch(chain, nets, batches(), compile=compile).run()
        return [net.state_dict() for net in nets]

    assert_as_eager(run, warns="a later Step might use" if reuses_fakes else None)
    assert len(compiled) == 2 - reuses_fakes


def test_two_backwards_from_one_step():
    def run(compile):
        net = network()
        optimizer, second = sgd(net), tp.Select(1) ** torch.mean ** tp.Backward()
        chain = STEP ** tp.ZeroGrad(net) ** tp.Split(tp.Select(0) ** tp.Backward(), second) ** tp.Optimize(optimizer)
        tp.Epoch(chain, net, batches(), compile=compile).run()
        return net.state_dict()

    assert_as_eager(run, warns="several Backwards")


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, lambda parameters: torch.optim.LBFGS(parameters, 0.1, 3)])
def test_other_optimizers_keep_the_graph(kind, compiled):
    def run(compile):
        net = network()
        return training(net, compile, kind(net.parameters())).run(), net.state_dict()

    assert_as_eager(run, tolerance=1e-4)
    assert len(compiled) == 1


def test_sparse_gradients():
    def run(compile):
        net = nn.Embedding(3, 3, sparse=True)
        data = [(targets, targets) for _, targets in batches()]
        return training(net, compile, torch.optim.SparseAdam(net.parameters()), data=data).run(), net.state_dict()

    assert_as_eager(run, warns="sparse gradients")


@pytest.mark.inductor
def test_activation_checkpointing():
    def run(compile):
        net = network(nn.Dropout(0.5))
        step = tp.Step(forward=lambda net, sample: (checkpoint(net, sample[0], use_reentrant=False).square().mean(),))
        return training(net, compile, step=step).run(), net.state_dict()

    assert_as_eager(run)


def test_mapping_batches_and_recipes(compiled):
    class Keyed(nn.Linear):
        def forward(self, features):
            return {"logits": super().forward(features)}

    def run(compile):
        net, data = Keyed(4, 3), [{"features": x, "labels": y} for x, y in batches()]
        training(net, compile, data=data).run()
        options = {"optimizer": sgd(net), "criterion": nn.CrossEntropyLoss(), "epochs": 2, "progress": False}
        return dict(tp.recipes.fit(net, data, data, clip=1.0, compile=compile, **options)), net.state_dict()

    assert_as_eager(run)
    assert len(compiled) == 3


@pytest.mark.parametrize("compile", [False, True])
def test_no_batch_reads_a_tensor_on_the_host(compile, monkeypatch):
    monkeypatch.setattr("torchpipe.utils.devices.READ_WITHOUT_SYNC", set())

    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            names = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__format__")
            if not torch.compiler.is_compiling() and function.__name__ in names:
                self.count += 1
            return function(*args, **(kwargs or {}))

    def reads_in_a_pass(length):
        net = network()
        optimizer = torch.optim.AdamW(net.parameters(), fused=not compile)
        learn = tp.Select("loss") ** tp.ZeroGrad(net) ** tp.Backward() ** tp.ClipGrad(1.0) ** tp.Optimize(optimizer, 2)
        report = tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")
        chain = STEP ** tp.Split(learn ** tp.Mean() ** tp.Log("loss"), report)
        epoch = tp.Epoch(chain, net, batches(*[8] * length), compile=compile)
        with Reads() as reads:
            epoch.run()
            before = reads.count
            epoch.run()
        return reads.count - before

    assert reads_in_a_pass(4) == reads_in_a_pass(12) > 0
