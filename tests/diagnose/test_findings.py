"""Each finding of tp.check, with the mistake and without it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import torchpipe as tp
from tests.helpers import learn, mean_loss
from tests.runs import looped, mlp, points, training, validation

MISTAKES = []


def mistake(kind, *words):
    """Register ``build(wrong)``, whose one finding has this kind and these words, and which is sound when repaired."""

    def register(build):
        MISTAKES.append(pytest.param(build, kind, words, id=build.__name__))
        return build

    return register


class Net(nn.Module):
    """An MLP with any further attributes, whose output goes through ``finish(self, logits)``."""

    def __init__(self, finish=lambda net, logits: logits, **more):
        super().__init__()
        self.body, self.finish = mlp(), finish
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.finish(self, self.body(x))


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def regression(outputs=1):
    x, _ = points()
    return nn.Linear(6, outputs), x, x.sum(1)


@mistake("unregistered", "'extra'", "plain list", "ModuleList")
def layers_in_a_list(wrong):
    layers = [nn.Linear(3, 3)]
    return training(Net(lambda net, x: net.extra[0](x), extra=layers if wrong else nn.ModuleList(layers)))


@mistake("unregistered", "'heads'", "plain dict", "ModuleDict")
def layers_in_a_dict(wrong):
    heads = {"a": nn.Linear(3, 3)}
    return training(Net(lambda net, x: net.heads["a"](x), heads=heads if wrong else nn.ModuleDict(heads)))


@mistake("unregistered", "ParameterList")
def parameters_in_a_list(wrong):
    scales = [nn.Parameter(torch.ones(3))]
    return training(Net(lambda net, x: net.scales[0] * x, scales=scales if wrong else nn.ParameterList(scales)))


@mistake("no-gradient", "'spare.weight', 'spare.bias'", "requires_grad_(False)")
def unused_layer(wrong):
    return training(Net(spare=nn.Linear(3, 3).requires_grad_(wrong)))


@mistake("no-gradient", "'0.weight', '0.bias'", "detach")
def cut_graph(wrong):
    return training(nn.Sequential(nn.Linear(6, 6), Apply(torch.detach if wrong else torch.relu), nn.Linear(6, 3)))


@mistake("no-optimizer", "'0.weight', '0.bias'", "optimizer")
def layer_left_out(wrong):
    net = mlp()
    net[0].requires_grad_(wrong)
    return training(net, optimizer=torch.optim.SGD(net[2].parameters(), 0.1))


@mistake("foreign-optimizer", "Optimize(SGD)", "another model")
def optimizer_of_a_copy(wrong):
    net = mlp()
    return training(net, optimizer=torch.optim.SGD((copy.deepcopy(net) if wrong else net).parameters(), 0.1))


@mistake("dtype", "layer '0' (Linear)", "float64[16, 6]", ".float()")
def float64_input(wrong):
    x, y = points()
    return training(data=(x.double() if wrong else x, y))


@mistake("dtype", "layer '0' (Conv1d)")
def float64_array_into_a_convolution(wrong):
    x, y = points()
    net = nn.Sequential(nn.Conv1d(1, 3, 6), nn.Flatten())
    return training(net, (x[:, None].numpy().astype("float64" if wrong else "float32"), y))


@mistake("batch-dimension", "layer '0' (Conv2d)", "float32[3, 4, 4]", "tp.Feed")
def single_images(wrong):
    samples = [(torch.rand(3, 4, 4), torch.tensor(1)) for _ in range(4)]
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    return training(net, tp.Feed(samples, 2 if not wrong else None))


@mistake("batch-dimension", "no batch dimension")
def single_rows_which_raise_nothing(wrong):
    samples = list(zip(*points()))
    return training(data=tp.Feed(samples, None if wrong else 4))


@mistake("batch-dimension", "channel dimension", "unsqueeze(1)")
def grey_images_without_a_channel(wrong):
    images = torch.rand(48, 4, 4)
    net = nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten())
    return training(net, (images if wrong else images[:, None], points()[1]))


@mistake("device", "the model (Net)", "on cpu and on meta", "register_buffer")
def tensor_left_behind(wrong):
    return training(Net(lambda net, x: x + net.shift, shift=torch.zeros(3, device="meta" if wrong else "cpu")))


@mistake("device", "layer '2' (Linear)", "tp.Step(device=")
def layer_on_another_device(wrong):
    net = mlp()
    net[2].to("meta" if wrong else "cpu")
    return training(net)


@mistake("dtype", "float64[16]")
def float64_targets(wrong):
    net, x, y = regression()
    net = nn.Sequential(net, nn.Sigmoid(), nn.Flatten(0))
    return training(net, (x, (y > 0).to(torch.float64 if wrong else torch.float32)), criterion=nn.BCELoss())


@mistake("softmax", "layer '3' (Softmax)", "raw logits")
def softmax_layer(wrong):
    return training(mlp(nn.Softmax(1) if wrong else nn.LogSoftmax(1)))


@mistake("softmax", "the model (Net)")
def softmax_function_in_evaluation(wrong):
    return validation(Net(lambda net, x: (x.softmax(-1) if wrong else x).clone()))


@mistake("softmax", "Sigmoid", "BCEWithLogitsLoss")
def sigmoid_before_logit_loss(wrong):
    net, x, y = regression()
    net = nn.Sequential(net, nn.Sigmoid(), nn.Flatten(0))
    return training(net, (x, (y > 0).float()), criterion=nn.BCEWithLogitsLoss() if wrong else nn.BCELoss())


@mistake("label-range", "from -1 to 1", "from 0 to 1")
def signs_for_a_logit_loss(wrong):
    net, x, y = regression()
    targets = y.sign() if wrong else (y > 0).float()
    return training(nn.Sequential(net, nn.Flatten(0)), (x, targets), criterion=nn.BCEWithLogitsLoss())


@mistake("label-range", "from 1 to 3", "3 classes", "4 outputs")
def labels_from_one(wrong):
    x, y = points()
    return training(data=(x, y + wrong))


@mistake("label-range", "ignore_index=-1")
def negative_labels(wrong):
    x, y = points()
    return training(data=(x, y - 1), criterion=nn.CrossEntropyLoss(ignore_index=-100 if wrong else -1))


@mistake("broadcast", "[16]", "[16, 1]", "[16, 16]", "reshape_as")
def flat_targets(wrong):
    net, x, y = regression()
    step = tp.Step(forward=lambda module, batch: {"loss": nn.functional.mse_loss(module(batch[0]), batch[1])})
    chain = step ** learn(torch.optim.SGD(net.parameters(), 0.1))
    return tp.Epoch(chain, net, tp.Feed((x, y if wrong else y[:, None]), 16))


@mistake("broadcast", "subtraction", "[16, 16]")
def flat_targets_in_a_written_loss(wrong):
    net, x, y = regression()
    return training(net, (x, y if wrong else y[:, None]), criterion=lambda out, y: ((out - y) ** 2).mean())


@mistake("non-finite", "layer '1' (Apply)", "call of log ", "loss is not finite")
def logarithm_of_a_negative(wrong):
    return training(nn.Sequential(nn.Linear(6, 6), Apply(torch.log if wrong else torch.exp), nn.Linear(6, 3)))


@mistake("non-finite", "the model (Net)", "call of sqrt ")
def nan_after_a_harmless_mask(wrong):
    def finish(net, x):
        weights = net.mask(x).softmax(1)
        return x + (weights - 2 * wrong).sqrt().detach()

    return training(Net(finish, mask=Apply(lambda x: x.masked_fill(torch.arange(3) == 0, -torch.inf))))


@mistake("non-finite", "the data", "float32[16, 6]")
def nan_in_the_data(wrong):
    x, y = points()
    x[:, 0] = torch.nan if wrong else 0
    return training(data=(x, y))


@mistake("non-finite", "parameter '2.bias'")
def nan_in_the_weights(wrong):
    net = mlp()
    nn.init.constant_(net[2].bias, torch.nan if wrong else 0)
    return validation(net)


@mistake("non-finite", "layer '2' (Apply)", "gradient through its call of sqrt", "'0.weight'")
def root_of_zero(wrong):
    root = Apply(lambda x: (x * 0 + (0 if wrong else 1e-8)).sqrt())
    return training(nn.Sequential(nn.Linear(6, 6), nn.Identity(), root, nn.Linear(6, 3)))


@mistake("non-finite", "call of log ")
def nan_that_a_guard_stops(wrong):
    net = mlp()
    step = tp.Step(forward=lambda net, batch: (net(batch[0]).square().mean() * (-1 if wrong else 1)).log())
    return tp.Epoch(step ** tp.StopOnNan() ** learn(torch.optim.SGD(net.parameters(), 0.01))[1:], net, [points()])


class Keeps(tp.Operation):
    def __init__(self):
        self.losses = []

    def forward(self, data):
        self.losses.append(data.loss)


class Adds(tp.Operation):
    total = 0

    def forward(self, data):
        self.total = self.total + data.loss


class KeepsTheLatest(tp.Operation):
    def forward(self, data):
        self.latest = data.loss


@mistake("leak", "Keeps() in 'train'", "'losses'", "detach()")
def list_of_losses(wrong):
    return training(None, None, Keeps() if wrong else tp.Detach() ** Keeps())


@mistake("leak", "Adds()", "'total'")
def running_total(wrong):
    return training(None, None, Adds() if wrong else KeepsTheLatest())


@mistake("leak", "'kept'")
def list_in_a_closure(wrong):
    kept = []
    return training(None, None, lambda out: kept.append(out.loss if wrong else out.loss.item()))


@mistake("leak", "the model (Net)", "'seen'")
def activations_in_the_model(wrong):
    return training(Net(lambda net, x: net.seen.append(x if wrong else x.detach()) or x, seen=[]))


@mistake("error", "layer '2' (Linear)", "float32[16, 8]", "float32[3, 7]", "RuntimeError")
def wrong_width(wrong):
    return training(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(7 if wrong else 8, 3)))


@mistake("error", "Select('acuracy')", "Choose among 'loss'")
def misspelt_name_after_a_rare_pass(wrong):
    train = training()
    valid = validation(train.module) ** tp.Select("acuracy" if wrong else "loss") ** tp.EarlyStop(2, "min")
    return tp.Loop(train, tp.Every(10, valid), epochs=20)


@mistake("error", "the data of 'train'", "FileNotFoundError")
def unreadable_sample(wrong):
    def load(sample):
        if wrong:
            raise FileNotFoundError("cat.jpg")
        return sample

    return training(data=tp.Feed(list(zip(*points())), 16, transform=load))


@mistake("unregistered", "'scale'", "torch.nn.Parameter")
def tensor_that_is_no_parameter(wrong):
    scale = torch.ones(3, requires_grad=True)
    return training(Net(lambda net, x: net.scale * x, scale=scale if wrong else nn.Parameter(scale)))


@mistake("no-leaf", "'scale'", ".to()")
def parameter_converted_afterwards(wrong):
    scale = nn.Parameter(torch.ones(3).double()).float() if wrong else nn.Parameter(torch.ones(3))
    return training(Net(lambda net, x: net.scale * x, scale=scale))


@mistake("no-leaf", "'scale'", "in forward")
def tensor_computed_once_from_a_parameter(wrong):
    log = nn.Parameter(torch.zeros(3))
    return training(Net(lambda net, x: net.scale * x, log=log, scale=log.exp() if wrong else log.view(1, 3)))


@mistake("built-in-forward", "the model (Net)", "float32[3, 3]", "__init__")
def layer_built_in_forward(wrong):
    head = nn.Linear(3, 3)
    return training(Net(lambda net, x: nn.Linear(3, 3)(x)) if wrong else Net(lambda net, x: net.head(x), head=head))


@mistake("no-optimizer", "'head.weight', 'head.bias'")
def layer_added_at_the_first_call(wrong):
    def finish(net, x):
        if not hasattr(net, "head"):
            net.head = nn.Linear(3, 3)
        return net.head(x)

    return training(Net(finish) if wrong else Net(finish, head=nn.LazyLinear(3)))


@mistake("dropout", "the model (Net)", "training=self.training")
def functional_dropout(wrong):
    return training(Net(lambda net, x: F.dropout(x, training=wrong or net.training)))


@mistake("dropout", "layer '3' (Apply)", "__init__")
def dropout_built_in_forward(wrong):
    return training(mlp(Apply(lambda x: nn.Dropout()(x)) if wrong else nn.Dropout()))


@mistake("dropout", "scaled_dot_product_attention")
def attention_dropout(wrong):
    def attend(net, x):
        rows = x[:, :, None]
        return F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.5 * (wrong or net.training))[..., 0]

    return training(Net(attend))


def over_sequences(layer, before=lambda x: x, after=lambda x: x[:, -1], length=5):
    net = nn.Sequential(Apply(before), layer, Apply(lambda x: after(x[0] if type(x) is tuple else x)), nn.Linear(4, 3))
    return training(net, (torch.randn(48, length, 4), points()[1]))


@mistake("mixed-samples", "layer '1' (LSTM)", "batch_first=True")
def recurrent_layer_without_batch_first(wrong):
    return over_sequences(nn.LSTM(4, 4, batch_first=not wrong))


@mistake("mixed-samples", "layer '1.self_attn'", "batch_first=True")
def transformer_without_batch_first_whose_length_is_the_batch_size(wrong):
    return over_sequences(nn.TransformerEncoderLayer(4, 2, 8, batch_first=not wrong), length=16)


@mistake("mixed-samples", "layer '0' (Apply)", "transpose")
def reshape_for_transpose(wrong):
    return over_sequences(nn.GRU(4, 4), lambda x: x.view(5, -1, 4) if wrong else x.transpose(0, 1), lambda x: x[-1])


@mistake("mixed-samples", "the model (Net)", "softmax")
def softmax_over_the_samples(wrong):
    return training(Net(lambda net, x: x.log_softmax(0 if wrong else 1)))


@pytest.mark.parametrize(("build", "kind", "words"), MISTAKES)
def test_the_mistake_is_found_and_named(build, kind, words):
    report = tp.check(build(True))
    assert [finding.kind for finding in report.findings] == [kind], report
    for word in words:
        assert word in str(report.findings[0])


@pytest.mark.parametrize(("build", "kind", "words"), MISTAKES)
def test_the_repaired_run_is_sound(build, kind, words):
    report = tp.check(build(False))
    assert (report.findings, report.error) == ([], None), report


def test_a_head_replaced_after_the_optimizer_was_built():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net[2] = nn.Linear(8, 3)
    stale, fresh = tp.check(training(net, optimizer=optimizer)).findings
    assert (stale.kind, fresh.kind) == ("foreign-optimizer", "no-optimizer")
    assert "[3, 8]" in stale.problem and "'2.weight'" in fresh.part


def test_gradients_left_by_earlier_work_do_not_hide_an_unused_layer():
    epoch = unused_layer(True)
    for parameter in epoch.module.parameters():
        parameter.grad = torch.ones_like(parameter)
    epoch = training(epoch.module, optimizer=torch.optim.SGD(epoch.module.parameters(), 0.1))
    assert [finding.kind for finding in tp.check(epoch).findings] == ["no-gradient"]


def test_the_report_shows_shapes_and_keeps_the_exception():
    report = tp.check(looped())
    assert report.shapes[:2] == [
        ("batch of 'train'", "(float32[16, 6], int64[16])"),
        ("  Step(CrossEntropyLoss)", "(loss=float32[], predictions=float32[16, 3], targets=int64[16])"),
    ]
    assert ("batch of 'valid'", "(float32[24, 6], int64[24])") in report.shapes
    assert str(report).startswith("No findings.") and "float32[24, 3]" in str(report)
    broken = wrong_width(True)
    report = tp.check(tp.Loop(broken, validation(broken.module)))
    assert isinstance(report.error, RuntimeError) and report.error.__traceback__ is not None
    assert report.notes == ["The Epoch 'valid' ran no batch, and was not checked."]


def test_the_report_keeps_names_as_text():
    net = nn.Sequential()
    net.add_module("<script>$a$", nn.Linear(5, 3))
    html = tp.check(training(net, None, tp.Log("<img>")))._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "$a$" not in html


def test_an_iterator_is_not_used_up():
    batches = iter([points()] * 3)
    report = tp.check(training(Net(extra=[nn.Linear(3, 3)]), batches))
    assert len(list(batches)) == 3
    assert [finding.kind for finding in report.findings] == ["unregistered"] and "iterator" in report.notes[0]


def test_what_is_no_run_is_refused():
    with pytest.raises(tp.PipelineError, match="Epoch or a Loop"):
        tp.check(mlp())
    with pytest.raises(tp.PipelineError, match="needs an Epoch"):
        tp.check(tp.Step() ** mean_loss())


SOUND = []


def sound(build):
    SOUND.append(build)
    return build


@sound
def resnet():
    models = pytest.importorskip("torchvision.models")
    return training(models.resnet18(num_classes=3), [(torch.rand(2, 3, 32, 32), torch.tensor([0, 2]))])


@sound
def transformer_with_masks():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

        def forward(self, tokens):
            mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
            return self.head(self.encoder(self.embed(tokens), mask)).transpose(1, 2)

    tokens = torch.randint(9, (32, 5))
    train = training(Model(), (tokens, tokens.roll(-1, 1)))
    return tp.Loop(train, tp.Epoch(tp.Step(nn.CrossEntropyLoss()) ** mean_loss(), train.module, train.data))


@sound
def hugging_face_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    net = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    mask = torch.tensor([[1, 1, 0]] * 4)
    return training(net, [{"input_ids": torch.randint(9, (4, 3)), "attention_mask": mask, "labels": mask[:, 0]}])


@sound
def gan_whose_generator_steps_seldom():
    nets = {"g": nn.Linear(2, 6), "d": nn.Linear(6, 1)}
    g, d = (learn(torch.optim.Adam(net.parameters()))[1:] for net in nets.values())
    critic = tp.Step(forward=lambda n, b: F.softplus(n["d"](n["g"](torch.randn(16, 2))) - n["d"](b[0])).mean())
    artist = tp.Step(forward=lambda n, b: F.softplus(-n["d"](n["g"](torch.randn(16, 2)))).mean())
    return tp.Epoch(tp.Split(critic**d, tp.Every(5, artist**g)), nets, tp.Feed(points(), 16))


@sound
def teacher_under_no_grad():
    def distil(nets, batch):
        with torch.no_grad():
            wanted = nets[1](batch[0]).softmax(1)
        return F.cross_entropy(nets[0](batch[0]), wanted)

    nets = mlp(), mlp()
    return tp.Epoch(tp.Step(forward=distil) ** learn(torch.optim.Adam(nets[0].parameters()))[1:], nets, [points()])


@sound
def long_window_with_fp16_and_a_made_schedule():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    schedule = tp.Schedule(lambda total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total))
    chain = tp.Step(nn.CrossEntropyLoss(), precision="fp16") ** learn(optimizer, accumulate=4) ** schedule
    x, y = points()
    return tp.Loop(tp.Epoch(chain, net, tp.Feed((x * 100, y), 4)), epochs=4)


@sound
def lbfgs():
    net = mlp()
    return training(net, optimizer=torch.optim.LBFGS(net.parameters(), max_iter=2))


@sound
def recurrent_with_sparse_embedding():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 3, batch_first=True)

        def forward(self, tokens):
            packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), [5] * len(tokens), batch_first=True)
            return self.lstm(packed)[1][0][0]

    net = Model()
    return training(net, (torch.randint(9, (48, 5)), points()[1]), optimizer=torch.optim.SGD(net.parameters(), 0.1))


@sound
def recomputed_activations():
    from torch.utils.checkpoint import checkpoint

    return training(Net(lambda net, x: checkpoint(net.last, x, use_reentrant=True), last=nn.Linear(3, 3)))


@sound
def compiled_module():
    return training(torch.compile(mlp()))


@sound
def compiled_epoch():
    plain = training()
    return tp.Epoch(plain.pipeline, plain.module, plain.data, compile=True)


@sound
def descent_written_by_hand():
    net = mlp()

    def descend(loss):
        for parameter in net.parameters():
            parameter.data -= 0.1 * parameter.grad

    chain = tp.Step(nn.CrossEntropyLoss()) ** tp.Select("loss") ** tp.ZeroGrad(net) ** tp.Backward() ** descend
    return tp.Epoch(chain, net, [points()])


@sound
def recipe():
    net = mlp()
    optimizer = torch.optim.AdamW(net.parameters())
    options = {"metrics": {"accuracy": tp.Accuracy()}, "clip": 1.0, "patience": 2, "epochs": 3}
    return tp.recipe(net, points(), points(), optimizer=optimizer, criterion=nn.CrossEntropyLoss(), **options)


@sound
def time_first_batches():
    net = nn.Sequential(nn.Embedding(3, 4), nn.LSTM(4, 3), Apply(lambda output: output[0].transpose(1, 2)))
    return training(net, [tuple(torch.randint(3, (2, 6, 4)))] * 2)


@sound
def bags_with_offsets():
    def forward(net, batch):
        return {"loss": F.cross_entropy(net(torch.randint(9, (32,)), torch.arange(0, 32, 2)), batch[1])}

    return training(nn.EmbeddingBag(9, 3), forward=forward)


@sound
def derivatives_by_points_that_the_model_holds():
    def slope(net, x):
        return x + torch.autograd.grad(net.body(net.grid).sum(), net.grid, create_graph=True)[0].mean()

    return training(Net(lambda net, x: slope(net, x) if net.training else x, grid=torch.rand(4, 6).requires_grad_()))


@sound
def loose_tensor_in_the_optimizer_and_a_pruned_weight():
    net = Net(lambda net, x: x * net.scale, scale=torch.ones(3, requires_grad=True))
    prune.l1_unstructured(net.body[0], "weight", 0.5)
    return training(net, optimizer=torch.optim.SGD([*net.parameters(), net.scale], 0.1))


@sound
def watched_run():
    net = mlp()
    return training(net, None, tp.Watch(net, every=1))


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (Apply(lambda x: x + torch.randn_like(x)), "layer '3' (Apply): It draws random numbers in randn_like"),
        (nn.BatchNorm1d(3, track_running_stats=False), "layer '3' (BatchNorm1d): It has no running statistics"),
        (Apply(lambda x: x.view(16, 3)), "raised RuntimeError"),
    ],
)
def test_what_may_be_on_purpose_is_only_a_note(last, words):
    report = tp.check(training(mlp(last)))
    assert not report.findings
    assert [words in note for note in report.notes] == [True], report


@pytest.mark.parametrize("build", SOUND)
def test_nothing_is_found_in_a_sound_run(build):
    report = tp.check(build())
    assert (report.findings, report.notes, report.error) == ([], [], None), report
    assert len(report.shapes) > 3


def test_nothing_is_found_in_the_demo(tmp_path, monkeypatch):
    from torchpipe import demo

    reports, run = [], tp.Loop.run

    def checked_run(loop):
        monkeypatch.undo()
        reports.append(tp.check(loop))
        return run(loop)

    monkeypatch.setattr(tp.Loop, "run", checked_run)
    demo.main(["--epochs", "1", "--runs", str(tmp_path)])
    [report] = reports
    assert (report.findings, report.notes) == ([], []) and "batch of 'valid'" in str(report)
