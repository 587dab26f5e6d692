"""The examples of docs/examples.rst, against plain loops and against interrupted runs."""

import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchpipe as tp
from tests.docs.test_cookbook import descend
from tests.helpers import ROOT, assert_same_weights, code_blocks, executed

PAGE = ROOT / "docs" / "examples.rst"
START, *BLOCKS = code_blocks(PAGE)
EXAMPLES = {
    name: START + block for name, block in zip(["lora", "dpo", "grpo", "contrastive", "muon"], BLOCKS, strict=True)
}
SCRIPT, CONFIG = ROOT / "examples/train_from_yaml.py", ROOT / "examples/config.yaml"


def ingredients(name):
    """The example's objects, and the RNG state, as they are just before it trains."""
    return executed(EXAMPLES[name].partition("history = ")[0])


def test_the_best_adapter_loads_and_the_run_folder_lacks_the_base_model():
    ran = executed(EXAMPLES["lora"])
    fresh = executed(EXAMPLES["lora"].partition("model = ")[0])
    loaded = fresh.peft.PeftModel.from_pretrained(fresh.base, "adapter")
    losses = [loaded(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in ran.texts[:8]]
    mean = sum(losses) / sum(len(ids) - 1 for ids in ran.texts[:8])
    assert mean == pytest.approx(min(tp.History.load("runs/adapter")["valid/loss"]), rel=1e-6)
    assert torch.load(max(Path("runs/adapter/checkpoints").glob("*.pt")), weights_only=True)["leaves out frozen"]


def test_dpo_equals_a_plain_loop_and_learns_the_preference():
    ran, hand = executed(EXAMPLES["dpo"]), ingredients("dpo")
    for pair in (pair for _ in range(3) for pair in hand.pairs):
        descend(hand.opt, hand.dpo_loss(hand.policy, pair))
    assert_same_weights(ran.policy, hand.policy)
    assert_same_weights(ran.reference, ingredients("dpo").policy)

    def preferred(policy):
        return policy(torch.arange(10)).softmax(1)[:, :5].sum(1).mean()  # the chosen texts have tokens below 5

    assert preferred(ran.policy) > preferred(ran.reference) + 0.2


def test_grpo_equals_a_plain_loop_and_raises_the_reward():
    ran = executed(EXAMPLES["grpo"])
    hand = executed(EXAMPLES["grpo"].partition("history = ")[0].replace("tp.context().log", "slice"))
    for prompts in (prompts for _ in range(4) for prompts in hand.prompts):
        batch = hand.rollout(prompts)
        for _ in range(3):
            descend(hand.opt, hand.grpo_loss(hand.policy, batch))
    assert_same_weights(ran.policy, hand.policy)
    assert ran.history["train/reward"][0] < 0.2 and ran.history["train/reward"][-1] > 0.6


@pytest.mark.parametrize(("name", "total", "stop", "repeated"), [("dpo", 24, 12, 4), ("grpo", 48, 29, 5)])
def test_it_resumes_exactly_after_a_kill(name, total, stop, repeated, python):
    python.code(EXAMPLES[name], killed_at=stop)
    steps = itertools.count()
    with register_optimizer_step_post_hook(lambda *_: next(steps) and None):
        resumed = executed(EXAMPLES[name])
    assert next(steps) == total - stop + repeated
    whole = executed(EXAMPLES[name].replace("runs/", "whole/"))
    assert_same_weights(resumed.policy, whole.policy)
    assert dict(resumed.history) == dict(whole.history)


def test_contrastive_training_in_slices_equals_whole_batches():
    ran, hand = executed(EXAMPLES["contrastive"]), ingredients("contrastive")
    for left, right in (pair for _ in range(3) for pair in hand.views):
        descend(hand.opt, hand.info_nce((hand.encoder(left), hand.encoder(right))))
    assert_same_weights(ran.encoder, hand.encoder, tolerance=1e-5)
    assert ran.history["train/loss"][-1] < ran.history["train/loss"][0]


def test_muon_beside_adamw_equals_a_plain_loop():
    # A limit that the gradients exceed, to show that the clipping covers both optimizers.
    ran, hand = executed(EXAMPLES["muon"].replace("ClipGrad(1.0)", "ClipGrad(0.1)")), ingredients("muon")
    for inputs, targets in (batch for _ in range(3) for batch in hand.data):
        hand.net.zero_grad()
        F.cross_entropy(hand.net(inputs), targets).backward()
        assert torch.nn.utils.clip_grad_norm_(hand.net.parameters(), 0.1) > 0.1
        hand.muon.step()
        hand.adamw.step()
    assert_same_weights(ran.net, hand.net)


def main(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [str(each) for each in (SCRIPT, *arguments)])
    script = executed(SCRIPT.read_text())
    script.main(script.parse())


def test_the_command_line_overrides_the_yaml_file_and_resumes(python, monkeypatch, capsys):
    (command,) = re.findall(r"\$ python examples/train_from_yaml.py examples/config.yaml (.*)", PAGE.read_text())
    arguments = [CONFIG, *shlex.split(command)]
    python.code(SCRIPT.read_text(), *arguments, killed_at=100)
    main(monkeypatch, *arguments)
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
    assert "resumed from" in Path("runs/slow/log.txt").read_text()
    hparams = json.loads(Path("runs/slow/run.json").read_bytes())["hparams"]
    assert (hparams["lr"], hparams["width"]) == (0.003, 64)

    # YAML reads 3e-3 as a string.
    Path("own.yaml").write_text(CONFIG.read_text().replace("lr: 0.01", "lr: 3e-3"))
    main(monkeypatch, "own.yaml")
    assert_same_weights(*(torch.load(f"runs/{name}/best.pt", weights_only=True) for name in ("slow", "digits")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "must have exactly these keys"),
        ("lr: [", "while parsing"),
        (CONFIG.read_text().replace("width", "widht"), "must have exactly these keys"),
        (CONFIG.read_text().replace("epochs: 10", "epochs: 2.5"), "invalid int value: '2.5'"),
        (CONFIG.read_text().replace("runs/digits", ""), "gives no value for out"),
    ],
    ids=range(6),
)
def test_a_bad_yaml_file_is_refused(text, message, monkeypatch, capsys):
    if text is not None:
        Path("bad.yaml").write_text(text)
    with pytest.raises(SystemExit):
        main(monkeypatch, "bad.yaml")
    assert message in capsys.readouterr().err
