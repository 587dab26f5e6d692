"""What depends on being the first to use the GPU, or changes its process for good."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.gpu.helpers import in_new_process, losses, training
from tests.helpers import assert_same_weights, batches, learn, mean_loss, noisy_net, plain_net, run, samples, sgd, step

pytestmark = pytest.mark.cuda


def a_check_that_starts_cuda_leaves_its_generator_unused():
    net = noisy_net()
    torch.manual_seed(3)
    assert not torch.cuda.is_initialized()
    tp.check(tp.Epoch(step(device="cuda:0") ** learn(sgd(net)), net, batches()))
    drawn = torch.rand(8, device="cuda")
    torch.manual_seed(3)
    assert torch.equal(drawn, torch.rand(8, device="cuda"))


def fit_and_workers_run_under_a_default_device():
    data = samples(32)
    torch.set_default_device("cuda")
    net = plain_net()
    options = {"optimizer": torch.optim.AdamW(net.parameters()), "criterion": nn.CrossEntropyLoss(), "progress": False}
    assert tp.fit(net, data, data, epochs=1, batch_size=8, **options).last("valid/loss") > 0
    assert len(list(tp.Feed(data, 8, shuffle=True, workers=1, transform=copy.copy))) == 4


def a_run_learns_where_there_is_no_room_for_a_copy_of_the_weights():
    base = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16))).requires_grad_(False)
    net = nn.Sequential(nn.Linear(6, 4096), base, nn.Linear(4096, 3)).to("cuda")
    room = 2.3 * 2**30  # the weights take 1 GiB, and their casts for one step half of that
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    optimizer = torch.optim.SGD([parameter for parameter in net.parameters() if parameter.requires_grad], 0.1)
    batch = samples(16)[0], torch.zeros(16, dtype=torch.long)
    with warnings.catch_warnings(action="ignore", category=tp.TorchpipeWarning):  # it may fall back
        seen = losses(training(net, optimizer, [batch] * 8, precision="bf16", compile=True))
    assert seen[-1] < seen[3] < seen[0], "Autocast has kept its casts of the first weights."
    assert not torch.is_autocast_enabled("cuda")


def training_is_compiled_after_an_evaluation_in_inference_mode():
    net = nn.Sequential(nn.Dropout(0.2), plain_net()).to("cuda")
    evaluation = tp.Loop(tp.Epoch(step() ** mean_loss(), net, batches(8), compile=True), epochs=1, progress=False)
    with torch.inference_mode():
        evaluation.run()
    seen = losses(training(net, torch.optim.AdamW(net.parameters(), 0.05), [samples()] * 12, compile=True))
    assert seen[-1] < seen[0]


def a_deterministic_seed_is_all_that_a_compiled_run_needs():
    def trained():
        tp.seed(0, deterministic=True)
        net = nn.Sequential(
            nn.Embedding(10, 4), nn.Flatten(), nn.Linear(64, 3)
        )  # rows recur, so their gradients add up
        feed = tp.Feed((torch.randint(10, (64, 16)), torch.randint(3, (64,))), 8, device="cuda")
        run(training(net, torch.optim.AdamW(net.parameters()), feed, compile=True))
        return net

    assert_same_weights(trained(), trained())


def after_collecting(sample):
    gc.collect()
    return sample


def a_worker_does_not_free_the_graphs_of_a_dropped_run():
    """Freeing a CUDA graph or an event in a forked process aborts it."""
    gc.disable()
    net, feed = plain_net(), tp.Feed(samples(64), 8, transform=copy.copy, device="cuda")
    run(training(net, torch.optim.AdamW(net.parameters()), feed, compile=True))
    del net, feed
    assert len(list(tp.Feed(samples(6), 2, workers=1, transform=after_collecting))) == 3


@pytest.mark.parametrize(
    "case",
    [
        a_check_that_starts_cuda_leaves_its_generator_unused,
        fit_and_workers_run_under_a_default_device,
        a_run_learns_where_there_is_no_room_for_a_copy_of_the_weights,
        training_is_compiled_after_an_evaluation_in_inference_mode,
        a_deterministic_seed_is_all_that_a_compiled_run_needs,
        a_worker_does_not_free_the_graphs_of_a_dropped_run,
    ],
)
def test_in_a_new_process(case):
    in_new_process(case)
