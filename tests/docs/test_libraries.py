"""The scripts in examples/cookbook that use other libraries, against what they give without us."""

import gc
import io
import itertools
import json
import re
import shlex
import weakref

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchpipe as tp
from tests.docs.test_cookbook import RECIPES, descend, ingredients
from tests.helpers import ROOT, assert_same_weights, executed
from tests.loggers.test_loggers import events


def test_optuna_prunes_trials_in_the_middle_of_fit():
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        study = executed(RECIPES["optuna_pruning"]).study
    epochs = {state: [] for state in ("COMPLETE", "PRUNED")}
    for trial in study.trials:
        epochs[trial.state.name].append(len(trial.intermediate_values))
    assert set(epochs["COMPLETE"]) == {4} and min(epochs["PRUNED"]) == 1 and study.best_value > 0.85
    assert len(steps) == 6 * sum(itertools.chain(*epochs.values()))


def test_two_hundred_trials_keep_memory_flat():
    source = (
        RECIPES["optuna_pruning"].replace("TPESampler", "RandomSampler").replace("x[:1500], y[:1500]", "x[:64], y[:64]")
    )
    names = {"alive": weakref.WeakSet()}
    # With 4 MB in each model, keeping one in ten would show.
    heavy = """
light = mlp
def mlp(*sizes):
    alive.add(net := light(*sizes))
    net.register_buffer("ballast", torch.ones(1_000_000))
    return net
"""
    exec(source.replace("def objective", heavy + "def objective"), names)

    def held():
        gc.collect()
        ours = sum(str(type(each).__module__).startswith("torchpipe") for each in gc.get_objects())
        return ours, psutil.Process().memory_info().rss

    objects, memory = held()
    names["study"].optimize(names["objective"], 180)
    later_objects, later_memory = held()
    assert {trial.state.name for trial in names["study"].trials[20:]} == {"COMPLETE", "PRUNED"}
    assert not names["alive"] and later_objects <= objects and later_memory - memory < 60e6


def test_hydra_sweeps_into_run_folders(python, tmp_path):
    (command,) = re.findall(r"python hydra_sweep.py (.*)", RECIPES["hydra_sweep"])
    for _ in range(2):
        python.file(ROOT / "examples/cookbook/hydra_sweep.py", *shlex.split(command))
    for job, width in enumerate([16, 64]):
        folder = tmp_path / "runs" / "sweep" / str(job)
        optimizer = {"optimizer/_target_": "torch.optim.AdamW", "optimizer/lr": 0.02}
        hparams = {"width": width, "epochs": 3, "name": f"width-{width}", **optimizer}
        assert json.loads((folder / "run.json").read_bytes())["hparams"] == hparams
        assert [event.value for event in events(folder).Scalars("train/lr")] == pytest.approx([0.02] * 3)
        assert "resumed from" in (folder / "log.txt").read_text()


def test_the_generate_metric_is_sacrebleus_on_the_whole_set():
    cooked = executed(RECIPES["seq2seq"])
    batch = cooked.collate(cooked.pairs[1000:])
    _, outputs, references = cooked.generate(cooked.model.eval(), batch)
    assert references == [text[::-1] for text in cooked.decode(batch["input_ids"])]
    scores = cooked.history["valid/bleu"]
    assert scores[0] < 50 < max(scores) == cooked.sacrebleu.corpus_bleu(outputs, [references]).score


def test_mixup_equals_timms_own_way():
    cooked = executed(RECIPES["mixup"])
    logits = cooked.net(cooked.x[1500:])
    assert cooked.history["valid/loss"][-1] == pytest.approx(F.cross_entropy(logits, cooked.y[1500:]).item())
    assert cooked.history["valid/accuracy"][-1] > 0.85

    hand = ingredients("mixup")
    feed = tp.Feed((hand.x[:1500], hand.y[:1500]), 64, shuffle=True, drop_last=True)
    for epoch in range(6):
        for batch in feed:
            images, shares = hand.mixup(*batch)
            descend(hand.opt, hand.soft_loss(hand.net(images), shares))
        hand.cosine.step(epoch + 1)
    assert_same_weights(cooked.net, hand.net)


def test_segmentation_is_measured_over_the_pixels_that_count():
    cooked = executed(RECIPES["segmentation"])
    epoch, best = cooked.history.best("valid/iou", "max")
    logits, masks = cooked.net(cooked.noisy[1500:]), cooked.masks[1500:]
    guesses, truth = logits.argmax(1)[masks != 255], masks[masks != 255]
    paper, ink = jaccard_score(truth, guesses, average=None)
    expected = {"iou": (paper + ink) / 2, "classes/iou_paper": paper, "classes/iou_ink": ink}
    expected["accuracy"] = (guesses == truth).double().mean().item()
    expected["loss"] = F.cross_entropy(logits, masks, ignore_index=255).item()
    assert {name: cooked.history[f"valid/{name}"][epoch] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert best > 0.8


def test_diffusion_samples_from_the_average_that_diffusers_would_keep():
    from diffusers.training_utils import EMAModel

    cooked = executed(RECIPES["diffusion"])
    assert cooked.history["train/loss"][-1] < 0.5 * cooked.history["train/loss"][0]

    hand = ingredients("diffusion")
    average = EMAModel(hand.unet.parameters(), 0.999)
    average.get_decay = lambda step: step / (9 + step)  # its own warm-up is the same, one step later
    for images in itertools.islice(tp.Feed(2 * hand.x - 1, 32, shuffle=True), 50):
        descend(hand.opt, hand.denoising_loss(hand.unet, images))
        average.step(hand.unet.parameters())
    average.copy_to(hand.ema.module.parameters())
    assert_same_weights(cooked.unet, hand.unet)
    assert_same_weights(cooked.ema.module, hand.ema.module, tolerance=1e-5)
    shown = events("runs/diffusion").Images("samples")
    assert [image.step for image in shown] == [20, 40, 50]
    first = np.array(Image.open(io.BytesIO(shown[-1].encoded_image_string)))[:8, :8, 0]
    np.testing.assert_allclose(first, 255 * hand.sample(None)[0, :, :, 0], atol=1)


def test_ppo_learns_and_resumes_in_the_middle_of_a_pass_as_a_plain_loop_runs():
    hand, falls = ingredients("ppo"), []
    feed = tp.Feed(hand.play.buffer, 256, shuffle=True)
    for _ in range(8):
        falls.append(hand.play.forward(None).item())
        for batch in (batch for _ in range(4) for batch in feed):
            hand.opt.zero_grad()
            hand.clipped_loss(hand.agent, batch).backward()
            torch.nn.utils.clip_grad_norm_(hand.agent.parameters(), 0.5)
            hand.opt.step()
    assert falls[-1] < falls[0] / 4

    resumable = RECIPES["ppo"].replace(" epochs=", " run_dir=tp.RunDir('run', resume=True, every=35), epochs=")
    steps = itertools.count(1)
    with register_optimizer_step_post_hook(lambda *_: next(steps) == 72 and 1 / 0):
        with pytest.raises(ZeroDivisionError):
            executed(resumable)
        resumed = executed(resumable)
    assert next(steps) - 1 == 128 + 2
    assert resumed.history["falls"] == falls
    assert_same_weights(resumed.agent, hand.agent)
