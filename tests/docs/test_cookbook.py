"""The scripts in examples/cookbook that need only scikit-learn, against plain loops and interrupted runs."""

import copy
import functools
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchpipe as tp
from tests.helpers import ROOT, assert_same_weights, executed

pytest.importorskip("sklearn")

RECIPES = {path.stem: path.read_text("utf-8") for path in ROOT.glob("examples/cookbook/*.py")}


def cook(name):
    return executed(RECIPES[name])


def ingredients(name, before="history = "):
    """The recipe's objects, and the random generators, as they are just before it trains."""
    return executed(RECIPES[name][: RECIPES[name].index(before)])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_language_model_has_the_gradients_of_joined_batches():
    cooked = cook("endless_stream")
    assert cooked.history["train/perplexity"][-1] < 1.2

    hand = ingredients("endless_stream")
    batches = iter(tp.Feed(hand.Sentences(), 8, collate=hand.pad))
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(hand.opt, 50)
    for _ in range(50):
        window = list(itertools.islice(batches, 4))
        logits = torch.cat([hand.net(batch["tokens"]).flatten(0, 1) for batch in window])
        hand.opt.zero_grad()
        F.cross_entropy(logits, torch.cat([batch["next"].flatten() for batch in window])).backward()
        torch.nn.utils.clip_grad_norm_(hand.net.parameters(), 1.0)
        hand.opt.step()
        cosine.step()
    assert_same_weights(cooked.net, hand.net, tolerance=1e-5)


def test_language_model_survives_sigkill(python, tmp_path, monkeypatch):
    python.code(RECIPES["endless_stream"], killed_at=23)
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        resumed = cook("endless_stream")
    assert len(steps) == 50 - 22

    (tmp_path / "unbroken").mkdir()
    monkeypatch.chdir(tmp_path / "unbroken")
    unbroken = cook("endless_stream")
    assert_same_weights(resumed.net, unbroken.net)
    assert resumed.history["train/perplexity"] == unbroken.history["train/perplexity"]


def test_wgan_gp():
    cooked = cook("wgan_gp")
    fake = cooked.nets["generator"](torch.randn(2000, 4))
    assert torch.dist(fake.mean(0), cooked.points.mean(0)) < 0.7
    assert fake.std(0).min() > 0.2

    hand = ingredients("wgan_gp")
    feed = tp.Feed(hand.points, 64, shuffle=True)
    for turn, real in enumerate((real for _ in range(15) for real in feed), 1):
        descend(hand.opts["critic"], hand.critic_loss(hand.nets, real))
        if turn % 5 == 0:
            descend(hand.opts["generator"], hand.generator_loss(hand.nets, real))
    for name in hand.nets:
        assert_same_weights(cooked.nets[name], hand.nets[name])


def test_dcgan():
    cooked = cook("dcgan")
    fakes = cooked.nets["generator"].eval()(torch.randn(500, 16, 1, 1)).flatten(1)
    assert (fakes.mean(0) - cooked.x.mean(0)).abs().mean() < 0.15  # 0.3 before training

    hand = ingredients("dcgan")
    feed = tp.Feed(hand.x.view(-1, 1, 8, 8), 64, shuffle=True)
    for real in (real for _ in range(4) for real in feed):
        fake = hand.nets["generator"](torch.randn(len(real), 16, 1, 1))
        descend(hand.opts["discriminator"], hand.judged(real, 1) + hand.judged(fake.detach(), 0))
        descend(hand.opts["generator"], hand.judged(fake, 1))
    assert_same_weights(cooked.nets, hand.nets)


def test_vae():
    cooked = cook("vae")
    without_a_code = F.binary_cross_entropy(cooked.x[:1500].mean(0).expand(297, -1), cooked.x[1500:]) * 64
    assert cooked.history["valid/elbo/error"][-1] + cooked.history["valid/elbo/kl"][-1] < without_a_code

    hand = ingredients("vae")
    feed = tp.Feed(hand.x[:1500], 64, shuffle=True)
    for step, images in enumerate(images for _ in range(12) for images in feed):
        terms = hand.terms(hand.vae, images)
        descend(hand.opt, terms["error"] + min(1.0, step / 200) * terms["kl"])
    assert_same_weights(cooked.vae, hand.vae)


def test_sam():
    cooked = cook("sam")
    assert cooked.history["valid/accuracy"][-1] > 0.85

    hand = ingredients("sam")

    def gradient(images, labels):
        hand.opt.zero_grad()
        F.cross_entropy(hand.net(images), labels).backward()

    feed = tp.Feed((hand.x[:1500], hand.y[:1500]), 64, shuffle=True)
    for batch in (batch for _ in range(6) for batch in feed):
        gradient(*batch)
        hand.opt.step(functools.partial(gradient, *batch))
    assert_same_weights(cooked.net, hand.net)


def test_gradual_unfreezing():
    cooked = cook("unfreezing")
    assert cooked.history["valid/accuracy"][-1] > 0.8

    hand = ingredients("unfreezing")
    feed = tp.Feed((hand.x[:1500], hand.y[:1500]), 64, shuffle=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(hand.opt, 8 * len(feed))
    for epoch in range(8):
        hand.upper.requires_grad_(epoch >= 2)
        hand.lower.requires_grad_(epoch >= 4)
        for images, labels in feed:
            descend(hand.opt, F.cross_entropy(hand.net(images), labels))
            cosine.step()
    assert_same_weights(cooked.net, hand.net)


def test_stochastic_weight_averaging():
    cooked = cook("swa")
    assert cooked.history["end/accuracy"][0] > 0.9 and cooked.averaged.n_averaged == 4

    hand = ingredients("swa")
    feed = tp.Feed((hand.x[:1500], hand.y[:1500]), 64, shuffle=True)
    for epoch in range(8):
        for images, labels in feed:
            descend(hand.opt, F.cross_entropy(hand.net(images), labels))
        if epoch >= 4:
            hand.averaged.update_parameters(hand.net)
        (hand.late if epoch >= 4 else hand.early).step()
    torch.optim.swa_utils.update_bn(hand.x[:1500].split(100), hand.averaged)
    assert_same_weights(cooked.averaged, hand.averaged)


def test_mean_teacher():
    cooked = cook("mean_teacher")
    assert cooked.history["valid/accuracy"][-1] > 0.7

    hand = ingredients("mean_teacher")
    teacher, feed = hand.ema.module, tp.Feed(hand.feeds)
    for batch in (batch for _ in range(8) for batch in feed):
        descend(hand.opt, hand.loss(hand.student, batch))
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), hand.student.parameters()):
                average.lerp_(weight, 1 - 0.9)
    assert_same_weights(cooked.student, hand.student)
    assert_same_weights(cooked.ema.module, teacher)


def test_truncated_bptt():
    cooked = cook("truncated_bptt")
    assert cooked.history["train/loss"][-1] < 0.05  # without the carried state, 2 of 20 targets are unknown: 0.1

    hand = ingredients("truncated_bptt")
    for _ in range(6):
        hidden = None
        for inputs, targets in hand.chunks:
            outputs, hidden = hand.net["rnn"](inputs, hidden)
            hidden = hidden.detach()
            descend(hand.opt, F.mse_loss(hand.net["head"](outputs), targets))
    assert_same_weights(cooked.net, hand.net)


def test_cross_validation_equals_five_fresh_runs():
    cooked = cook("folds")
    assert min(cooked.scores) > 0.9

    hand = ingredients("folds", before="for fold in")
    for fold in range(5):
        net, held = copy.deepcopy(hand.net), hand.folds == fold
        opt = torch.optim.Adam(net.parameters(), lr=0.02)
        feed = tp.Feed((hand.x[~held], hand.y[~held]), 128, shuffle=True)
        best, best_epoch = 0, 0
        for epoch in range(20):
            for images, labels in feed:
                descend(opt, F.cross_entropy(net(images), labels))
            accuracy = (net(hand.x[held]).argmax(1) == hand.y[held]).double().mean().item()
            if accuracy > best:
                best, best_epoch, weights = accuracy, epoch, copy.deepcopy(net.state_dict())
            elif epoch - best_epoch == 2:
                break
        assert cooked.scores[fold] == pytest.approx(best)
    assert_same_weights(cooked.net, weights)


class Crash(Exception):
    pass


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("wgan_gp", lambda recipe: torch.nn.ModuleDict(recipe.nets)),
        ("dcgan", lambda recipe: recipe.nets),
        ("unfreezing", lambda recipe: recipe.net),
        ("swa", lambda recipe: recipe.averaged),
        ("vae", lambda recipe: recipe.vae),
        ("sam", lambda recipe: recipe.net),
        ("mean_teacher", lambda recipe: recipe.ema.module),
        ("truncated_bptt", lambda recipe: recipe.net),
        ("folds", lambda recipe: recipe.net),
    ],
)
def test_a_recipe_resumes_from_the_middle_of_a_pass(name, trained):
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == crash_at:
            raise Crash

    crash_at = None
    folder = "f'run{fold}'" if name == "folds" else "'run'"
    epochs = {"swa": 6, "unfreezing": 6}.get(name, 3)  # those two change their ways in the fifth
    script = re.sub(r" epochs=\d+", f" epochs={epochs}", RECIPES[name])
    resumable = script.replace(" epochs=", f" run_dir=tp.RunDir({folder}, resume=True, every=13), epochs=")
    with register_optimizer_step_post_hook(count):
        unbroken = executed(script)
        total = len(steps)
        crash_at = total + total // 2 + 9
        with pytest.raises(Crash):
            executed(resumable)
        resumed = executed(resumable)
    assert len(steps) - crash_at < total * 0.6, "it started afresh"
    assert_same_weights(trained(resumed), trained(unbroken))
    assert dict(resumed.history) == dict(unbroken.history)
