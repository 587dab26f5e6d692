"""Going on, reopening a run, looking at the latest values, and reading a traceback."""

import pickle
import signal
import traceback

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn
from tests.runs import at_step, looped, points, training


def seeded(*more, **options):
    torch.manual_seed(0)
    return looped(*more, **options)


def test_more_counts_from_the_rounds_that_are_done_in_memory_or_on_disk(tmp_path):
    expected = dict(seeded(epochs=6).run())
    loop = seeded(epochs=2, run_dir=tmp_path)
    loop.run()
    assert len(loop.run(more=1)["valid/loss"]) == 3 == loop.epochs
    relaunched = looped(epochs=2, run_dir=tp.RunDir(tmp_path, resume=True))
    assert dict(relaunched.run(more=3)) == expected
    with pytest.raises(tp.PipelineError, match="not both"):
        loop.run(4, more=1)


def test_more_goes_past_a_limit_on_updates():
    loop = looped(epochs=None, updates=3)
    loop.run()
    assert loop.run(more=1).steps("valid/loss") == [3, 6]


def test_a_run_that_trains_nothing_says_so_and_how_to_go_on(capsys, tmp_path):
    loop, stopped = looped(progress=True, run_dir=tmp_path), looped(at_step(4, lambda: tp.context().stop("enough")))
    loop.run(), stopped.run()
    assert "Nothing" not in capsys.readouterr().err
    stopped.progress = True
    loop.run(), stopped.run()
    finished, reason = capsys.readouterr().err.splitlines()
    assert "Nothing was trained" in finished and "run(more=1)" in finished and "(enough)" in reason
    with pytest.raises(tp.PipelineError, match=r"has done 3 already.*run\(more=2\)"):
        loop.run(epochs=2)
    relaunched = looped(run_dir=tp.RunDir(tmp_path, resume=True))
    assert [len(relaunched.run(epochs)["valid/loss"]) for epochs in (1, 2, 4)] == [3, 3, 4]


def test_last_gives_a_value_of_any_kind(tmp_path):
    def build():
        kinds = tp.Lambda(
            lambda _: {"text": f"at {tp.context().step}", "matrix": torch.eye(2), "odd": (abs, lambda: 0)}
        )
        train = training(None, None, kinds ** tp.Log("x"))
        halve = tp.Schedule(torch.optim.lr_scheduler.StepLR(train.find(tp.Optimize)[0].optimizer, 1, 0.5))
        return tp.Loop(train**halve, epochs=3, run_dir=tp.RunDir(tmp_path, resume=True), progress=False)

    history = build().run()
    assert list(history) == ["train/loss"] and history.last("train/loss") == history["train/loss"][-1]
    assert history.last("train/x/text") == "at 8" and history.last("train/x/matrix").equal(torch.eye(2))
    assert pickle.loads(pickle.dumps(history)).last("train/x/text") == "at 8"
    assert history.last("train/lr") == build().run().last("train/lr") == 0.0025
    with pytest.raises(KeyError, match=r"'train/x/text'.*'train/lr'"):
        history.last("lr")


def test_a_history_loads_from_its_folder_while_the_run_goes_on_and_after(tmp_path):
    seen = []
    train = training()
    stages = (
        train,
        tp.Select("train/loss") ** tp.Log('=odd, "name"\né'),
        lambda _: seen.append(tp.History.load(tmp_path)),
    )
    stop = tp.Select("train/loss") ** tp.EarlyStop(2, delta=9)
    history = tp.Loop(*stages, stop, run_dir=tmp_path, hparams={"lr": 0.1}, progress=False).run()
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("train/loss,3,9,0.1")  # as in the middle of a write
    loaded = tp.History.load(tmp_path)
    assert dict(loaded) == dict(history) and loaded.steps("train/loss") == [3, 6, 9]
    assert (loaded.hparams, loaded.stop_reason, loaded.last("train/lr")) == ({"lr": 0.1}, history.stop_reason, 0.01)
    assert seen[-1]["train/loss"][:2] == history["train/loss"][:2] and seen[-1].stop_reason is None


def test_a_history_loads_from_a_url(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    history = looped(run_dir="memory://daily/run").run()
    assert dict(tp.History.load("memory://daily/run")) == dict(history)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text.encode("utf-8-sig"), None),
        (lambda text: text.replace("\r\n", "\n").encode() + b"\n", None),
        (lambda text: text.replace(",", ";").encode(), "begins with 'name;epoch"),
        (lambda text: text.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_table_that_another_program_has_saved(change, message, tmp_path):
    history = looped(run_dir=tmp_path).run()
    (tmp_path / "metrics.csv").write_bytes(change((tmp_path / "metrics.csv").read_bytes().decode()))
    (tmp_path / "run.json").write_text("[]")
    if message is None:
        assert dict(tp.History.load(tmp_path)) == dict(history)
    else:
        with pytest.raises(tp.CheckpointError, match=message):
            tp.History.load(tmp_path)
    with pytest.raises(tp.CheckpointError, match="run_dir="):
        tp.History.load(tmp_path / "checkpoints")


def frames(action, kind):
    with pytest.raises(kind) as caught:
        action()
    return [frame for frame, _ in traceback.walk_tb(caught.value.__traceback__)][1:], caught.value


def test_a_traceback_shows_the_users_lines_and_the_batch(monkeypatch):
    class Net(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs)

    net, optimizer = Net(nn.Linear(5, 3)), torch.optim.SGD([torch.zeros(1)])
    optimizer.add_param_group({"params": net.parameters()})
    epoch = tp.Epoch(tp.Step(nn.CrossEntropyLoss()) ** learn(optimizer), net, [points()])
    monkeypatch.delenv("TORCHPIPE_FULL_TRACEBACK")
    for action in epoch.run, tp.Loop(epoch, progress=False).run:
        shown, _ = frames(action, RuntimeError)
        assert [frame.f_code.co_qualname.split(".")[-2] for frame in shown] == ["Plan", "Net", "Linear"]
        assert shown[0].f_locals["batch"][0].shape == (48, 6)
    shown, _ = frames(lambda: tp.fit(net, points(), optimizer=optimizer, criterion=nn.MSELoss()), tp.PipelineError)
    assert [frame.f_code.co_name for frame in shown] == ["<lambda>"]
    monkeypatch.setenv("TORCHPIPE_FULL_TRACEBACK", "1")
    assert len(frames(epoch.run, RuntimeError)[0]) > 10


def test_a_clean_interrupt_says_how_to_carry_on_and_an_abort_does_not(tmp_path):
    def interrupted(times):
        def press():
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)

        return frames(looped(at_step(4, press), run_dir=tmp_path / str(times)).run, KeyboardInterrupt)[1]

    [note] = pickle.loads(pickle.dumps(interrupted(1))).__notes__
    assert note == f"Interrupted at step 5, with a checkpoint in {tmp_path / '1'}. loop.run() resumes."
    assert not hasattr(interrupted(2), "__notes__")
