"""tp.Stateful, the context, and what plain operators and subclasses of built-in ones may count on."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import torchmetrics
from torch import nn

import torchpipe as tp
from tests.core.operators import Doubling, Patience, Through, broken_and_unbroken
from tests.helpers import Spy, assert_same_weights, batches, learn, noisy_net, plain_net, run, sgd, step, values

LOSS = step() ** tp.Select("loss")
MEAN = tp.Mean() ** tp.Log("loss")


def over(chain, *numbers, **options):
    return tp.Epoch(chain, nn.Identity(), list(numbers), **options)


def test_a_shared_operator_starts_blank_in_each_loop_and_at_each_place():
    stop = tp.Select("value") ** Patience(2)
    for _ in range(3):
        history = run(values(3, 2, 2.5, 2.5, 0, 0) ** tp.Split(stop, stop), epochs=6)
        assert (len(history["valid/value"]), history.stop_reason) == (4, "no gain")
    assert not hasattr(stop[1], "best")


def test_reset_is_called_once_for_each_place_and_knows_its_context():
    seen = []

    class Noting(tp.Stateful):
        def reset(self):
            seen.append((tp.context().name, tp.context().planned))

        def forward(self, data):
            return data

    op = Noting()
    loop = tp.Loop(over(op, 1, 2, 3) ** op, epochs=2, progress=False)
    assert str(loop) and not seen
    loop.run(), loop.run(3)
    assert sorted(seen) == [("valid", 2), ("valid", 6)]


@pytest.mark.parametrize(
    "hold", [lambda op: op, lambda op: [op], lambda op: {"a": (op,)}], ids=["bare", "list", "dict"]
)
def test_a_branch_is_ended_printed_and_checked(hold):
    class Holder(tp.Stateful):
        def __init__(self, held):
            self.held = held

        def forward(self, data):
            branch = self.held["a"] if isinstance(self.held, dict) else self.held
            outputs.append((branch[0] if isinstance(branch, (list, tuple)) else branch)(data))
            return data

    outputs, holder = [], Holder(hold(MEAN))
    assert over(holder, 1.0, 2.0).run() == {"loss": 1.5}
    assert outputs == [tp.SKIP] * 2
    assert [line.split("  ")[-1].strip() for line in str(LOSS**holder).splitlines()[-2:]] == [
        "some batches",
        "per pass",
    ]
    with pytest.raises(tp.PipelineError, match=r"in Holder.*no Backward"):
        over(Holder(hold(tp.Optimize(sgd(plain_net())))), 1)


@pytest.mark.parametrize("at", [2, 4, 7])
def test_state_and_branches_resume(at, tmp_path):
    def build(seed, tripwire, run_dir):
        net = noisy_net(seed)
        seldom = Doubling(tp.Split(tp.Log("now"), tp.Sum() ** tp.Log("sum")))
        train = tp.Epoch(step() ** Through(learn(sgd(net), accumulate=3)) ** seldom**tripwire, net, batches())
        return tp.Loop(train, epochs=2, run_dir=run_dir, progress=False), net

    assert_same_weights(*broken_and_unbroken(build, tmp_path, at))


def test_an_epoch_in_a_branch_resumes_in_the_middle(tmp_path):
    def build(seed, tripwire, run_dir):
        net = noisy_net(seed)
        valid = tp.Epoch(tripwire**LOSS**MEAN, net, batches(3))
        train = tp.Epoch(step() ** learn(sgd(net)), net, batches(2))
        return tp.Loop(train, Doubling(valid), epochs=5, run_dir=run_dir, progress=False), net

    assert_same_weights(*broken_and_unbroken(build, tmp_path, 5))


def test_modules_generators_and_the_models_own_parameters_survive_a_resume(tmp_path):
    class Pull(tp.PerUpdate):
        def reset(self):
            net = tp.context().modules[0]
            self.anchor = copy.deepcopy(net)
            self.pairs = list(zip(net.parameters(), self.anchor.parameters()))
            self.generator = torch.Generator().manual_seed(0)
            self.totals = {}

        def op(self, parameters):
            for parameter, anchor in self.pairs:
                self.totals[parameter] = self.totals.get(parameter, 0) + torch.rand((), generator=self.generator)
                parameter.lerp_(anchor, 0.01 * self.totals[parameter])

    def build(seed, tripwire, run_dir):
        net = plain_net(seed)
        train = tp.Epoch(step() ** learn(sgd(net)) ** Pull() ** tripwire, net, batches())
        return tp.Loop(train, epochs=2, run_dir=run_dir, progress=False), net

    assert_same_weights(*broken_and_unbroken(build, tmp_path, 3))


def test_loading_takes_back_what_was_assigned_later():
    @dataclasses.dataclass
    class Latest(tp.Stateful):
        count: int = 0

        def forward(self, data):
            self.count += 1
            return self.count

    loop = tp.Loop(over(Latest() ** tp.Log("count"), 0, 0), epochs=1, progress=False)
    blank = loop.state_dict()
    loop.run()
    loop.load_state_dict(blank)
    assert loop.run()["valid/count"] == [1, 2]


def test_its_own_state_dict_is_used_beside_its_modules(tmp_path):
    class Own(tp.Stateful):
        def __init__(self):
            self.norm = nn.BatchNorm1d(6, affine=False)

        def reset(self):
            self.count, self.unstorable = 0, object()

        def forward(self, batch):
            self.count += 1
            tp.context().log("seen", self.count + self.norm.running_mean.sum())
            return self.norm(batch[0]), batch[1]

        def state_dict(self):
            return self.count

        def load_state_dict(self, state):
            self.count = state

    def build(seed, tripwire, run_dir):
        net = plain_net(seed)
        train = tp.Epoch(Own() ** step() ** learn(sgd(net)) ** tripwire, net, batches())
        return tp.Loop(train, epochs=1, run_dir=run_dir, progress=False), net

    assert_same_weights(*broken_and_unbroken(build, tmp_path, 3))


class Last(tp.Stateful):
    def __init__(self, op):
        self.op = op

    def forward(self, data):
        self.last = data
        return tp.SKIP

    def end_pass(self):
        self.op(self.last)
        return self.last


def test_end_pass_emits_to_the_right_and_may_feed_a_branch():
    chain = Last(tp.Sum() ** tp.Log("inner")) ** tp.Log("outer")
    assert dict(run(over(chain, 1, 2, 3), epochs=2)) == {"valid/inner": [3, 3], "valid/outer": [3, 3]}
    assert [chain(4), chain(5), chain.finish()] == [tp.SKIP, tp.SKIP, {"inner": 5, "outer": 5}]


def test_end_run_is_undone_for_a_state_dict_and_when_the_run_carries_on():
    class Negate(tp.Stateful):
        def forward(self, data):
            return data

        def end_run(self):
            return flip() or flip

    def flip():
        net[0].weight.data.neg_()

    net, twin = plain_net(), plain_net()
    loop = tp.Loop(tp.Epoch(step() ** learn(sgd(net)), net, batches()), Negate(), progress=False)
    loop.run(1)
    assert torch.equal(loop.state_dict()["objects"]["train/module"]["weights"]["0.weight"], -net[0].weight)
    loop.run(2)
    run(tp.Epoch(step() ** learn(sgd(twin)), twin, batches()), epochs=2)
    assert torch.equal(net[0].weight, -twin[0].weight)


def test_what_cannot_be_stateful_is_refused():
    class Late(tp.Stateful):
        def reset(self):
            self.mean = tp.Mean()

    net = plain_net()
    opt = torch.optim.LBFGS(net.parameters())
    with pytest.raises(tp.PipelineError, match=r"closure.*Patience\(3\).*several times"):
        tp.Epoch(LOSS ** Patience(3) ** learn(opt)[1:], net, batches())
    tp.Epoch(step() ** learn(opt) ** Patience(3), net, batches()).run()
    with pytest.raises(tp.PipelineError, match=r"'mean' in reset.*__init__"):
        over(Late(), 1).run()


def test_the_context_plans_counts_time_and_lists_modules():
    net, teacher = plain_net(), nn.Identity()
    spies = [Spy(lambda _: tp.context().planned) for _ in range(7)]
    update = learn(sgd(net), accumulate=2) ** spies[0] ** tp.PerUpdate(spies[1] ** tp.Every(2, spies[2]))
    chain = step() ** update**teacher ** tp.If(lambda _: True, spies[3]) ** tp.Mean(every=4) ** spies[4]
    others = Spy(lambda _: (tp.context().modules, tp.context().mean_over_ranks(torch.tensor(2)), tp.context().seconds))
    loop = tp.Loop(tp.Repeat(2, tp.Epoch(chain, net, batches()) ** spies[5]), spies[6] ** others, progress=False)
    loop.run(3)
    assert [set(spy.seen) for spy in spies] == [{30}, {18}, {9}, {None}, {12}, {6}, {3}]
    assert all(spy.seen[0] in (None, len(spy.seen)) for spy in spies)
    (modules, number, first), *_, (_, _, last) = others.seen
    assert modules[0] is net and teacher in modules
    assert type(number) is float and number == 2 and 0 < first < last


def test_a_stop_without_a_checkpoint_drops_the_window(tmp_path):
    net = plain_net()
    stop = tp.If(lambda _: tp.context().step == 7, lambda _: tp.context().stop("bad", checkpoint=False))
    train = tp.Epoch(step() ** learn(sgd(net), accumulate=5) ** stop, net, batches())
    assert run(train, epochs=3, run_dir=tmp_path).stop_reason == "bad"
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["000001-step-5.pt"]
    assert_same_weights(tp.load_checkpoint(tmp_path, plain_net(1)), net)


class Holds(tp.Operation):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, data):
        return data


@pytest.mark.parametrize("inner", [MEAN, [tp.Every(2, print)], tp.Split(Patience(1)), tp.EarlyStop(1)], ids=repr)
def test_a_plain_operator_that_holds_running_state_is_refused_if_it_would_be_lost(inner, tmp_path):
    with pytest.raises(tp.CheckpointError, match=r"'inner'.*tp.Stateful"):
        run(values(1), Holds(inner), run_dir=tmp_path)
    tp.Loop(values(1), Holds(inner))


def test_one_that_holds_no_running_state_is_not():
    for inner in (tp.Select(0) ** tp.Log("x"), tp.EMA(plain_net(), 0.9), values(1), Holds(None)):
        assert over(Holds(inner) ** tp.Log("y"), 1).run() == {"y": 1}


def test_modules_of_an_operator_with_state_dict_are_in_eval_mode_when_evaluating():
    class Embed(tp.Operation):
        def __init__(self):
            self.norms = [nn.BatchNorm1d(6)]

        def forward(self, batch):
            return self.norms[0](batch[0]), batch[1]

        def state_dict(self):
            return self.norms[0].state_dict()

        def load_state_dict(self, state):
            self.norms[0].load_state_dict(state)

    embed = Embed()
    tp.Epoch(embed ** step(), plain_net(), batches()).run()
    assert embed.norms[0].num_batches_tracked == 0 and embed.norms[0].training


@pytest.mark.parametrize("base", [tp.Operation, tp.Stateful, tp.Accumulator, tp.Step])
def test_no_attribute_name_of_a_user_means_anything_to_the_engine(base):
    names = "_role _every _branches _at _written _direct _direct_calls _bind _handed _forward _device _passes_input n"

    class Odd(base):
        def __init__(self):
            super().__init__()
            vars(self).update(dict.fromkeys(names.split(), 2))

        def reset(self):
            pass

        def forward(self, *_):
            return self.calculate()

        def calculate(self):
            return sum(getattr(self, name) for name in names.split())

    chain = Odd() ** tp.Log("sum")
    assert repr(chain) == "Odd() ** Log('sum')"
    assert run(over(chain, 0, 0, 0))["valid/sum"] == [26] * (1 if base is tp.Accumulator else 3)
    assert [name for name in dir(base) if name[0] == "_" and "__" not in name and name != "_abc_impl"] == [
        "_repr_html_"
    ]


@pytest.mark.parametrize("metric", [lambda p, t: (p.argmax(1) == t).float().mean(), "streamed"])
def test_subclasses_of_built_in_operators_are_used_and_resumed(metric, tmp_path):
    class Percent(tp.Metric):
        def reset(self):
            super().reset()
            self.batches = 0

        def forward(self, data):
            super().forward(data)
            self.batches += 1

        def calculate(self):
            return 100 * super().calculate() + 1000 * self.batches

    class Tightening(tp.ClipGrad):
        def op(self, parameters):
            self.norm *= 0.8
            super().op(parameters)

    class Smoothed(tp.Log):
        average = 0

        def forward(self, data):
            self.average = 0.5 * self.average + 0.5 * data.item()
            super().forward(self.average)
            return data

    class Counting(tp.EarlyStop):
        calls = 0

        def forward(self, data):
            self.calls += 1
            tp.context().log("calls", self.calls)
            return super().forward(data)

    def build(seed, tripwire, run_dir):
        net = plain_net(seed)
        opt = sgd(net)
        update = learn(opt)[:3] ** Tightening(0.5) ** tp.Optimize(opt, 2) ** Smoothed("smooth") ** Counting(99)
        percent = Percent(torchmetrics.Accuracy("multiclass", num_classes=3) if metric == "streamed" else metric)
        chain = step() ** tp.Split(update, percent ** tp.Log("percent"), tripwire)
        loops.append(tp.Loop(tp.Epoch(chain, net, batches()), epochs=2, run_dir=run_dir, progress=False))
        return loops[-1], net

    loops = []
    assert_same_weights(*broken_and_unbroken(build, tmp_path, 3))
    assert 5005 <= loops[0].history["train/percent"][0] <= 5100


@pytest.mark.parametrize("how", ["loop", "epoch", "direct", "evaluate"])
def test_what_is_dropped_frees_its_model_at_once(how, tmp_path):
    def trained():
        net = plain_net()
        opt = sgd(net)
        chain = step() ** learn(opt, accumulate=2) ** tp.EMA(net, 0.5) ** Doubling(MEAN) ** tp.EarlyStop(9, restore=net)
        if how == "loop":
            tp.Loop(tp.Epoch(chain, net, batches()), epochs=1, run_dir=tp.RunDir.new(tmp_path)).run()
        elif how == "epoch":
            tp.Epoch(chain, net, tp.Feed(batches())).run()
        elif how == "direct":
            chain(net, batches()[0])
        else:
            tp.evaluate(net, batches(), criterion=nn.CrossEntropyLoss())
        return weakref.ref(net), weakref.ref(net[0].weight)

    trained()  # torch's first optimizer imports a lot
    gc.disable()
    try:
        assert [reference() for reference in trained()] == [None, None]
    finally:
        gc.enable()
