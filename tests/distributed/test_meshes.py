"""A small Llama on four processes, under each way of sharding it, against a plain PyTorch loop."""

import copy
import functools
import os
import signal

import pytest
import tensorboardX  # noqa: F401
import torch
import torch._dynamo  # here, and not in each forked rank
import torch.distributed.checkpoint
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

import tests.helpers as helpers
import torchpipe as tp
from tests.distributed.test_placement import refusal
from tests.helpers import assert_same_weights, learn, plain_net, run, samples, sgd, step
from torchpipe.distributed import launch, rank
from torchpipe.distributed.ranks import gather
from torchpipe.storage import shards
from torchpipe.utils.sharding import whole

pytestmark = pytest.mark.timeout(200)

BATCH, EPOCHS, DECAY = 8, 2, 0.5
# The data-parallel ranks, the tensor-parallel ones, and the shape of fully_shard's mesh.
LAYOUTS = {
    "one process": (1, 1, None),
    "4 x 1": (4, 1, None),
    "2 x 2": (2, 2, None),
    "1 x 4": (1, 4, None),
    "fully_shard": (4, 1, (4,)),
    "hybrid": (4, 1, (2, 2)),
    "fully_shard and tensor parallelism": (2, 2, (2,)),
}


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3, use_cache=False))


def texts(count):
    """Each has another number of labels."""
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(24, (count, 7), generator=generator)
    lengths = torch.randint(2, 8, (count, 1), generator=generator)
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(7) >= lengths, -100)}


TRAIN, VALID = texts(19), texts(11)  # the last batch leaves some ranks without a sample, and the last update is short


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)


@functools.cache
def by_hand():
    model = llama()
    optimizer, average, norms, losses = adamw(model), copy.deepcopy(model), [], []
    for _ in range(EPOCHS):
        for tokens, labels in zip(*(column.split(2 * BATCH) for column in TRAIN.values())):
            optimizer.zero_grad()
            model(tokens, labels=labels).loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            for own, source in zip(average.parameters(), model.parameters()):
                own.detach().lerp_(source, 1 - DECAY)
        losses.append(average(**VALID).loss.item())
    assert max(norms) > 1
    return model.state_dict(), {"train/grad_norm": norms, "valid/loss": losses}


def sharded(model, layout):
    data, tensor, shape = LAYOUTS[layout]
    mesh = init_device_mesh("cpu", (data, tensor), mesh_dim_names=("dp", "tp")) if tensor > 1 else None
    if mesh is not None:
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        parallelize_module(model.model.layers[0], mesh["tp"], plan)
    if shape is not None:
        own = (
            init_device_mesh("cpu", shape, mesh_dim_names=("copy", "part")[-len(shape) :])
            if mesh is None
            else mesh["dp"]
        )
        for part in (model.model.layers[0], model):
            fully_shard(part, mesh=own)
    return model


def weights_of(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


def trained(model, data_ranks, folder=None, dies_at=None):
    def die(_):
        if tp.context().step == dies_at and rank() == tp.distributed.world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    optimizer, ema, forward = adamw(model), tp.EMA(model, DECAY), tp.Step() ** tp.Select("loss")
    update = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.GradNorm() ** tp.ClipGrad(1.0) ** tp.Optimize(optimizer, 2)
    train = tp.Epoch(forward**update**ema**die, model, tp.Feed(TRAIN, BATCH // data_ranks))
    valid = tp.Epoch(forward ** tp.Mean() ** tp.Log("loss"), ema.module, tp.Feed(VALID, BATCH // data_ranks))
    history = run(train, valid, epochs=EPOCHS, run_dir=folder and tp.RunDir(folder, resume=True, every=1, source=False))
    for parameter, state in optimizer.state.items():
        assert getattr(state["exp_avg"], "placements", None) == getattr(parameter, "placements", None)
    return weights_of(model), dict(history)


def on_layout(layout, seed=0, **options):
    return trained(sharded(llama(seed), layout), LAYOUTS[layout][0], **options)


def killed(layout, folder, at, seed=0):
    with pytest.raises(RuntimeError, match="exit code -9"):
        launch(lambda: on_layout(layout, seed, folder=folder, dies_at=at), LAYOUTS[layout][0] * LAYOUTS[layout][1])


def assert_as_by_hand(result):
    weights, history = by_hand()
    assert_same_weights(result[0], weights, 2e-5)
    torch.testing.assert_close({name: list(values) for name, values in result[1].items()}, history, rtol=2e-5, atol=0)


def test_a_llama_equals_the_plain_loop_and_resumes_exactly_after_a_kill(tmp_path):
    def resumed_and_unbroken():
        return {each: (on_layout(each, seed=1, folder=tmp_path / each), on_layout(each)) for each in layouts}

    layouts = list(LAYOUTS)[1:]
    for layout in layouts:
        killed(layout, tmp_path / layout, at=2)
    for layout, (resumed, unbroken) in launch(resumed_and_unbroken, 4).items():
        print(layout)
        assert_as_by_hand(unbroken)
        assert_same_weights(resumed[0], unbroken[0])
        assert resumed[1] == unbroken[1]
        assert_same_weights(tp.load_checkpoint(tmp_path / layout, llama(2)), unbroken[0])


def test_a_checkpoint_goes_from_mesh_to_mesh_and_through_one_process(tmp_path):
    # With a single data-parallel rank, a checkpoint may lie inside an accumulation.
    for seed, layout in enumerate(["1 x 4", "hybrid", "one process", "fully_shard and tensor parallelism"]):
        killed(layout, tmp_path, (1, 2, 4, 5)[seed], seed)
    assert_as_by_hand(launch(lambda: on_layout("2 x 2", seed=9, folder=tmp_path), 4))


@pytest.mark.skipif(not hasattr(transformers, "DistributedConfig"), reason="needs a newer transformers")
def test_the_plan_of_transformers_trains_and_predicts(tmp_path):
    def job():
        config = transformers.DistributedConfig(tp_size=2)
        model = LlamaForCausalLM.from_pretrained(tmp_path, distributed_config=config)
        assert any(hasattr(each, "placements") for each in model.parameters())
        before = tp.predict(model, {"input_ids": VALID["input_ids"]}, batch_size=4)
        return before, trained(model, 1)

    llama().save_pretrained(tmp_path)
    before, result = launch(job, 2)
    torch.testing.assert_close(before, llama()(VALID["input_ids"]).logits)
    assert_as_by_hand(result)


def split_net(mesh, seed=0):
    return parallelize_module(plain_net(seed), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_ranks_that_share_a_batch_share_their_random_numbers_and_predictions_keep_their_order():
    def job():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        drawn = {}
        for name, net, options in [
            ("seen", split_net(mesh["tp"]), {}),
            ("told", plain_net(), {"data_parallel": mesh["dp"]}),
        ]:
            torch.manual_seed(rank() if name == "seen" else 0)
            spy = helpers.Spy(lambda batch: (batch[0].sum().item(), torch.rand(()).item()))
            run(tp.Epoch(spy ** step() ** learn(sgd(net)), net, tp.Feed(samples(8), 2, shuffle=True)), **options)
            drawn[name] = gather(spy.seen)
        nets = split_net(mesh["tp"]), fully_shard(split_net(mesh["tp"]), mesh=mesh["dp"])
        streamed = [torch.cat(list(tp.predict(net, samples(9)[0], batch_size=2, stream=True))) for net in nets]
        return drawn, [*streamed, *(tp.predict(net, samples(9)[0], batch_size=2) for net in nets)]

    drawn, predictions = launch(job, 4)
    for first, second, third, fourth in drawn.values():
        assert first == second and third == fourth
        assert {*first[0], *first[1]}.isdisjoint({*third[0], *third[1]})
    for each in predictions:
        torch.testing.assert_close(each, plain_net()(samples(9)[0]))


def test_what_fits_no_mesh_is_refused_on_every_rank():
    def train(net, data=None, forward=None, **options):
        chain = tp.Step(nn.CrossEntropyLoss(), forward=forward) ** learn(sgd(net))
        return refusal(lambda: run(tp.Epoch(chain, net, data or tp.Feed(samples(8), 2)), **options))

    def job():
        from torch.distributed.pipelining import PipelineStage

        mesh, rows = init_device_mesh("cpu", (2,)), TensorDataset(*samples(8))
        stage = PipelineStage(nn.Linear(6, 6), rank(), 2, torch.device("cpu"))
        return {
            "need the same batch, but data_parallel=": train(split_net(mesh), data_parallel=mesh),
            "Split the data by the data-parallel rank": train(
                split_net(mesh), DataLoader(rows, 2, sampler=DistributedSampler(rows))
            ),
            "PipelineStage. torchpipe does not run pipeline": train(stage.submod, forward=lambda *_: stage),
            "shapes or dtypes. torchpipe does not run pipeline": train(nn.Linear(6, 3 + rank())),
        }

    for words, messages in launch(job, 2).items():
        assert all(words in message for message in messages), messages
    with pytest.raises(tp.PipelineError, match="takes a DeviceMesh"):
        tp.Loop(helpers.values(1), data_parallel=2)


def test_several_updates_and_their_optimizers_resume_on_shards(tmp_path):
    def job(is_sharded, stops=(2,)):
        for epochs in stops:
            torch.manual_seed(0)
            critic, generator = plain_net(), nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
            if is_sharded:
                mesh = init_device_mesh("cpu", (2,))
                fully_shard(critic, mesh=mesh)
                # Two parameters of one shape, which are sharded along different axes.
                fully_shard(
                    generator, mesh=mesh, shard_placement_fn=lambda p, g=generator: Shard(int(p is g[0].weight))
                )
            first, second = sgd(critic), adamw(generator)
            judge = tp.Step(forward=lambda nets, batch: nets[0](nets[1](batch[0])).square().mean())
            # Each ZeroGrad comes last, so gradients that reach the other model would count.
            updates = [
                judge
                ** tp.Backward()
                ** tp.SkipSpikes()
                ** tp.ClipGrad(value=0.05)
                ** tp.Optimize(each)
                ** tp.ZeroGrad(each)
                for each in (first, second)
            ]
            feed = tp.Feed(samples(12), 4 // tp.distributed.world_size())
            folder = tp.RunDir(tmp_path / str(is_sharded), resume=True, source=False)
            run(tp.Epoch(tp.Split(*updates), (critic, generator), feed), epochs=epochs, run_dir=folder)
        return weights_of(nn.Sequential(critic, generator))

    assert_same_weights(launch(lambda: job(True, (1, 2)), 2), job(False), 1e-5)


def test_a_rank_that_cannot_see_the_shards_gets_them_from_rank_zero(tmp_path):
    def job():
        def build(seed):
            net = fully_shard(plain_net(seed), mesh=init_device_mesh("cpu", (2,)))
            train = tp.Epoch(step() ** learn(sgd(net)), net, tp.Feed(samples(8), 2))
            return tp.Loop(train, epochs=1, run_dir=tp.RunDir(tmp_path, source=False), progress=False), net

        (first, saved), (second, loaded) = build(0), build(1)
        first.run()
        if rank():  # as on another machine
            folder_of = shards.folder_of
            shards.folder_of = lambda path: tmp_path / "nowhere" if tmp_path in path.parents else folder_of(path)
        second.load_checkpoint()
        return weights_of(loaded), weights_of(saved)

    assert_same_weights(*launch(job, 2))


def test_fit_counts_its_intervals_by_the_mesh_and_scales_a_mix_of_plain_and_sharded_gradients():
    def job():
        net = split_net(init_device_mesh("cpu", (2,))) if tp.distributed.world_size() > 1 else plain_net()
        net.append(nn.LayerNorm(3))
        options = {"epochs": 2, "batch_size": 8, "validate_every": 2, "precision": "fp16", "progress": False}
        history = tp.fit(net, samples(32), optimizer=sgd(net), criterion=nn.CrossEntropyLoss(), **options)
        return weights_of(net), len(history["train/loss"])

    (weights, intervals), (expected, _) = launch(job, 2), job()
    assert intervals == 4
    assert_same_weights(weights, expected, 5e-3)


def test_a_skip_before_a_sharded_forward_is_refused_unless_all_ranks_skip(monkeypatch):
    def job(skipping):
        net = fully_shard(plain_net(), mesh=init_device_mesh("cpu", (2,)))
        chain = tp.Lambda(lambda batch: tp.SKIP if rank() in skipping and not tp.context().batch else batch)
        return len(
            run(tp.Epoch(chain ** step() ** learn(sgd(net)) ** tp.Log("loss"), net, helpers.batches(4)))["train/loss"]
        )

    assert launch(lambda: job((0, 1)), 2) == 1
    monkeypatch.setattr("torchpipe.distributed.lockstep.FAILURE_SECONDS", 0.2)
    with pytest.raises(tp.PipelineError, match=r"Only some ranks skip Step.*wait in its collectives"):
        launch(lambda: job((1,)), 2)
