"""Operators from another package keep the guarantees of the built-in ones."""

import os
from pathlib import Path

import pytest
import torch

import torchpipe as tp
from tests.compile.conftest import compiled  # noqa: F401  (it spares generating kernels)
from tests.extending import scenario
from tests.extending.scenario import CASES, Run, by_hand
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, sgd, step
from tests.processes import run_script

each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def left_behind(site, tmp_path_factory):
    """The folders of the killed runs, and the results of two ranks."""
    folder = tmp_path_factory.mktemp("runs")
    paths = os.pathsep.join(map(str, [site, Path(__file__).parents[2]]))
    done = run_script("-m", scenario.__name__, folder, PYTHONPATH=paths)
    assert done.returncode == 0, done.stderr
    assert "TorchpipeWarning" not in done.stderr
    return folder


def assert_same(result, expected, tolerance=0.0):
    assert result["stopped"] == expected["stopped"]  # it holds the best loss, which a rank's own batches would change
    torch.testing.assert_close(result | {"stopped": None}, expected | {"stopped": None}, rtol=tolerance, atol=tolerance)


@each_case
@pytest.mark.parametrize("fp16", [False, True], ids=["fp32", "fp16"])
def test_a_killed_run_resumes_to_the_hand_written_result(kit, left_behind, case, fp16):
    expected = by_hand(case, noisy_net(), fp16)
    relaunched = Run(kit, case, noisy_net(seed=1), fp16, folder=left_behind / f"{case}-{fp16}")
    assert_same(relaunched.finish(), expected)
    assert relaunched.steps[0] == scenario.SAVED_AT
    assert bool(expected["stopped"]) == ("patience" in CASES[case])
    assert (relaunched.context.skipped > 0) == fp16


@each_case
def test_two_ranks_give_the_hand_written_result(left_behind, case):
    first, second = (torch.load(left_behind / f"rank-{rank}.pt")[case] for rank in range(2))
    assert bool(first["stopped"]) == ("patience" in CASES[case])
    assert_same(first, by_hand(case, plain_net()), tolerance=1e-5)
    assert_same(second, first)


@each_case
def test_a_compiled_run_gives_the_hand_written_result(kit, case, compiled):  # noqa: F811
    expected = by_hand(case, noisy_net())
    assert_same(Run(kit, case, noisy_net(), compile=True).finish(), expected, tolerance=1e-5)
    assert compiled


@each_case
def test_check_finds_nothing_and_leaves_no_trace(kit, case):
    expected = by_hand(case, noisy_net())
    run = Run(kit, case, noisy_net())
    report = tp.check(run.loop, batches=2 * scenario.ACCUMULATE)
    assert (report.findings, report.error) == ([], None)
    assert report.notes == []  # the test's own list of steps only collects values
    assert_same(run.finish(), expected)


@each_case
def test_check_operator_passes_and_leaves_the_model_alone(kit, case):
    net = noisy_net()
    tp.testing.check_operator(scenario.chain_for(kit, case, net), batches(5), module=net)
    assert_same_weights(net, noisy_net())


def test_patience_passes_check_operator_on_its_own_and_counts_misses_in_a_row(kit):
    losses = [3.0, 4.0, 2.0, 2.0, 5.0, 1.0]
    tp.testing.check_operator(kit.Patience(2), losses)
    epoch = tp.Epoch(kit.Patience(2) ** tp.Log("loss"), plain_net(), losses, train=True, size=lambda _: 1)
    history = tp.Loop(epoch, epochs=1, progress=False).run()
    assert history.stop_reason == "no gain on 2.000"
    assert list(history["train/loss"]) == losses[:5]


def test_the_average_leaves_the_model_when_the_run_carries_on(kit):
    expected = by_hand("average", noisy_net())
    run = Run(kit, "average", noisy_net())
    run.loop.run(1)
    assert_same_weights(run.net, run.loop.find(kit.Average)[0].module)
    run.loop.epochs = scenario.EPOCHS
    assert_same(run.finish(), expected)


def test_the_average_leaves_the_model_when_a_finished_run_is_relaunched_for_longer(kit, tmp_path):
    expected = by_hand("average", noisy_net())
    Run(kit, "average", noisy_net(), folder=tmp_path).loop.run(1)
    assert_same(Run(kit, "average", noisy_net(seed=1), folder=tmp_path).finish(), expected)


def pruning(kit, net, data):
    return tp.Epoch(step() ** learn(sgd(net), accumulate=2) ** kit.Prune(0.5, every=3), net, data)


@pytest.mark.parametrize("length", [{"epochs": 2}, {"updates": 7}, {"epochs": 2, "updates": 100}], ids=str)
def test_pruning_reaches_its_sparsity_with_the_last_update(kit, length):
    net = plain_net()
    tp.Loop(pruning(kit, net, batches(7)), progress=False, **length).run()
    assert [(layer.weight == 0).float().mean().item() for layer in (net[0], net[2])] == [0.5, 0.5]


def test_pruning_says_that_it_needs_a_planned_length(kit):
    with pytest.raises(ValueError, match="Give the Loop updates="):
        pruning(kit, plain_net(), batches()).run()
