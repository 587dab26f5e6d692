"""Each logger, read back as its users would: by TensorBoard's own reader, the csv module, and wandb's files."""

import argparse
import csv
import dataclasses
import io
import json
import logging
import math
import random
import sys
import traceback
import wave

import numpy as np
import pytest
import torch

import torchpipe as tp
from tests.helpers import learn
from tests.runs import ENDINGS, looped, mlp, points, run_until

HPARAMS = {"lr": 0.01, "model": {"width": 8, "act": "relu"}, "amp": False}
FLAT = {"lr": 0.01, "model/width": 8, "model/act": "relu", "amp": False}
IMAGE = (torch.arange(3 * 4 * 5).reshape(3, 4, 5) * 4).to(torch.uint8)
SOUND = torch.linspace(-1, 1, 50)


def media(data):
    where = tp.context()
    if where.batch == 0:
        where.log("note", "<b>fine</b>")
        where.log("spread", torch.tensor([1, 2, 3, torch.nan], dtype=torch.bfloat16))
        where.log("picture", IMAGE, kind="image")
        where.log("sound", (SOUND, 8000), kind="audio")


def events(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(folder), size_guidance=reader.STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars(folder, name):
    return [(event.step, pytest.approx(event.value)) for event in events(folder).Scalars(name)]


def decoded(png):
    return torch.from_numpy(np.array(pytest.importorskip("PIL.Image").open(io.BytesIO(png)))).permute(2, 0, 1)


def assert_is_the_sound(encoded):
    with wave.open(io.BytesIO(encoded)) as sound:
        assert sound.getframerate() == 8000
        np.testing.assert_allclose(np.frombuffer(sound.readframes(99), "<i2") / 32767, SOUND, atol=1e-4)


def test_tensorboard_gets_every_kind(tmp_path):
    history = looped(media, loggers=[tp.loggers.TensorBoard(tmp_path)], hparams=HPARAMS).run()
    read = events(tmp_path)
    assert scalars(tmp_path, "valid/loss") == list(zip([3, 6, 9], history["valid/loss"]))
    assert scalars(tmp_path, "train/lr") == [(0, 0.01), (3, 0.01), (6, 0.01)]
    assert all(event.value > 0 for event in read.Scalars("valid/samples_per_second"))
    assert set(history) == {"train/loss", "valid/loss"}
    assert read.Tensors("train/note/text_summary")[0].tensor_proto.string_val == [b"<b>fine</b>"]
    spread = read.Histograms("train/spread")[0].histogram_value
    assert (spread.num, spread.min, spread.max) == (3, 1, 3)
    assert torch.equal(decoded(read.Images("train/picture")[0].encoded_image_string), IMAGE)
    assert_is_the_sound(read.Audio("train/sound")[0].encoded_audio_string)

    from tensorboard.plugins.hparams import metadata

    content = read.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()} == FLAT


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[1e25] * 2, [0, 1, 3e38], [-1e300, 1e300], [1e30, math.nextafter(1e30, 0)]])
def test_a_histogram_counts_values_of_any_size(values, tmp_path):
    log = tp.Every(3, (lambda _: torch.tensor(values, dtype=torch.float64)) ** tp.Log("spread"))
    looped(log, epochs=1, loggers=[tp.loggers.TensorBoard(tmp_path)]).run()
    spread = events(tmp_path).Histograms("train/spread")[0].histogram_value
    assert (sum(spread.bucket), spread.min, spread.max) == (len(values), min(values), max(values))


def test_a_run_that_carries_on_has_each_point_once(tmp_path):
    loop = looped(run_dir=tmp_path)
    loop.run(1)
    history = loop.run(3)
    assert scalars(tmp_path, "train/loss") == list(zip([3, 6, 9], history["train/loss"]))


@pytest.mark.parametrize("package", ["tensorboardX", "torch.utils.tensorboard"])
def test_a_users_writer_is_used_and_left_open(package, tmp_path):
    writer = pytest.importorskip(package).SummaryWriter(str(tmp_path))
    history = looped(media, tp.Accuracy() ** tp.Log(writer, "Exact"), loggers=[writer], hparams=HPARAMS).run()
    writer.add_scalar("later", 1.0, 0)
    writer.close()
    assert (
        scalars(tmp_path, "Exact") == scalars(tmp_path, "train/Exact") == list(zip([3, 6, 9], history["train/Exact"]))
    )
    assert scalars(tmp_path, "later") == [(0, 1.0)] and len(list(tmp_path.glob("events*"))) == 1
    assert_is_the_sound(events(tmp_path).Audio("train/sound")[0].encoded_audio_string)


class Pictures(tp.loggers.Logger):
    def image(self, name, value, step, epoch):
        self.latest = value


def logged_picture(value, kind="image"):
    logger = Pictures()
    looped(lambda _: tp.context().log("x", value, kind=kind), epochs=1, loggers=[logger]).run()
    return logger.latest


def test_images_arrive_in_one_form():
    assert torch.equal(logged_picture(IMAGE[:, :2].permute(1, 2, 0).numpy()), IMAGE[:, :2])
    assert torch.equal(logged_picture(IMAGE / 255), IMAGE)
    assert logged_picture(torch.tensor([[-1.0, 0.0, 1.0]])).tolist() == [[[0, 128, 255]]] * 3
    grid = logged_picture(torch.ones(4, 1, 2, 2))
    assert grid.shape == (3, 5, 5) and grid[0, 2].sum() == 0 and grid[0, 0].tolist() == [255, 255, 0, 255, 255]
    figure = pytest.importorskip("matplotlib.figure").Figure((2, 1), dpi=10, facecolor="red")
    assert torch.equal(logged_picture(figure, None), torch.tensor([255, 0, 0]).byte().view(3, 1, 1).expand(3, 10, 20))


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_csv_holds_exact_numbers_and_one_header(tmp_path):
    loop = looped(media, loggers=[tp.loggers.CSV(tmp_path / "new" / "log.csv")])
    loop.run(1)
    history = loop.run(3)
    found = [row for row in rows(tmp_path / "new" / "log.csv") if row["name"] == "valid/loss"]
    assert [(int(row["epoch"]), int(row["step"]), float(row["value"])) for row in found] == list(
        zip([0, 1, 2], [3, 6, 9], history["valid/loss"])
    )


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", " =a", "\ta", "\ra"])
def test_no_csv_cell_starts_a_formula(name, tmp_path):
    epoch = tp.Epoch(tp.Step() ** (lambda _: -1.0) ** tp.Log('x,"\n=y'), mlp(), [points()], name=name)
    tp.Loop(epoch, epochs=1, run_dir=tmp_path, progress=False).run().to_csv(tmp_path / "history.csv")
    for file in ("metrics.csv", "history.csv"):
        written = {row["name"]: row["value"] for row in rows(tmp_path / file)}
        assert written[f"'{name}/x,\"\n=y"] == "-1.0"
        assert all(cell.startswith("'") for cell in written)


def test_a_function_gets_each_number():
    seen = []
    history = looped(media, loggers=lambda *args: seen.append(args)).run()
    assert [args[1:] for args in seen if args[0] == "train/loss"] == list(zip(history["train/loss"], [3, 6, 9]))
    assert {type(value) for _, value, _ in seen} == {float}


def test_python_logging_gets_lines_and_fields(caplog):
    with caplog.at_level(logging.INFO, "mine"):
        more = tp.Accuracy() ** tp.Log("100%s\n")
        history = looped(media, more, epochs=1, loggers=[logging.getLogger("mine")], hparams=HPARAMS).run()
    assert caplog.messages[0] == "hparams: lr=0.01, model/width=8, model/act='relu', amp=False"
    assert "epoch 0, step 0: train/note='<b>fine</b>'" in caplog.messages
    assert f"epoch 0, step 3: valid/loss={history['valid/loss'][0]:.6g}" in caplog.messages
    [record] = [record for record in caplog.records if "100%s" in record.getMessage()]
    assert (record.metric, record.step, [record.value]) == ("train/100%s\n", 3, history["train/100%s\n"])
    assert "\n" not in record.getMessage()


@pytest.mark.parametrize("wrong", [tp.loggers.CSV, "runs", lambda value: None, 3])
def test_what_is_no_logger_is_refused_at_once(wrong):
    with pytest.raises(tp.PipelineError, match="loggers="):
        looped(loggers=[wrong])


def test_a_loggers_name_is_refused_as_a_whole():
    with pytest.raises(tp.PipelineError, match=r"tp\.loggers.*'wandb'"):
        looped(loggers="wandb")


class Diary(tp.loggers.Logger):
    def __init__(self):
        self.entries = []

    def open(self, step):
        self.entries.append(("open", step))

    def hparams(self, values):
        self.entries.append(("hparams", values))

    def file(self, path):
        self.entries.append(("file", path.name, path.exists()))

    def close(self):
        self.entries.append("close")


def test_the_protocol_is_called_in_order_and_closed_on_an_error(tmp_path):
    @dataclasses.dataclass
    class Model:
        width: int = 8
        act: str = "relu"

    diary = Diary()
    hparams = argparse.Namespace(lr=np.float64(0.01), model=Model(), amp=False)
    loop = looped(lambda _: 1 / (1 - tp.context().epoch), loggers=[diary], hparams=hparams, run_dir=tmp_path)
    loop.run(1)
    assert diary.entries[:2] == [("open", 0), ("hparams", FLAT)] and diary.entries[-1] == "close"
    assert ("file", "pipeline.txt", True) in diary.entries
    diary.entries.clear()
    with pytest.raises(ZeroDivisionError):
        loop.run(2)
    assert (diary.entries[0], diary.entries[-1]) == (("open", 3), "close")
    with pytest.raises(tp.PipelineError, match="hparams="):
        looped(hparams=[1])


def test_a_hydra_config_is_resolved_inside_lists_and_may_have_unset_values(monkeypatch):
    monkeypatch.setenv("STORE", "open-sesame-123")
    settings = {"width": 8, "sizes": ["${width}", 3], "unused": "???", "stores": [{"password": "${oc.env:STORE}"}]}
    config = pytest.importorskip("omegaconf").OmegaConf.create(settings)
    flat = {"width": 8, "sizes": "[8, 3]", "unused": "???", "stores": "[{'password': '***'}]"}
    assert looped(hparams=config).hparams == flat
    assert looped(hparams={"all": config}).hparams == {f"all/{name}": value for name, value in flat.items()}


def test_hparams_may_be_a_pydantic_model_whose_secrets_stay_hidden():
    pydantic = pytest.importorskip("pydantic")

    class Model(pydantic.BaseModel):
        width: int = 8
        act: str = "relu"

    class Settings(pydantic.BaseModel):
        lr: float = 0.01
        model: Model = Model()
        amp: bool = False
        token: pydantic.SecretStr
        private: str = pydantic.Field("left out", exclude=True)

    assert looped(hparams=Settings(token="hidden")).hparams == {**FLAT, "token": "*" * 10}
    assert looped(hparams={"model": Model()}).hparams == {"model/width": 8, "model/act": "relu"}
    with pytest.raises(tp.PipelineError, match="hparams="):
        looped(hparams=Settings)


@pytest.mark.parametrize(
    ("value", "shown"), [(["a b", "c"], [b"a b\n\nc"]), (("a",), [b"a"]), (["a", 1], []), ([], [])]
)
def test_a_list_of_strings_is_text(value, shown, tmp_path):
    looped(tp.Every(3, (lambda _: value) ** tp.Log("samples")), epochs=1, run_dir=tmp_path).run()
    read = events(tmp_path)
    assert [read.Tensors(tag)[0].tensor_proto.string_val[0] for tag in read.Tags()["tensors"]] == shown


@pytest.mark.parametrize("method", ["hparams", "scalar", "image", "ended", "close"])
def test_a_failing_logger_warns_once_and_harms_nothing(method):
    def fail(*args):
        raise OSError("disk full")

    expected = dict(looped(media).run())
    torch.manual_seed(0)
    seen = []
    broken = type("Broken", (tp.loggers.Logger,), {method: fail})()
    with pytest.warns(tp.TorchpipeWarning, match=f"Broken failed in {method}.*disk full") as warned:
        history = looped(media, loggers=[broken, lambda *args: seen.append(args[0])], hparams=HPARAMS).run()
    assert len(warned) == 1 and dict(history) == expected and seen.count("valid/loss") == 3


@pytest.mark.parametrize("method", ["identify", "open"])
def test_a_logger_that_cannot_open_ends_the_run_before_it_trains(method):
    def fail(*args):
        raise ConnectionError("no answer from https://me:made-up-for-a-tracker@tracker.invalid")

    before, after, broken = Diary(), Diary(), type("Broken", (Diary,), {method: fail})()
    with pytest.raises(tp.PipelineError, match=r"Broken could not be opened.*no answer.*loggers=") as caught:
        looped(pytest.fail, loggers=[before, broken, after]).run()
    assert (before.entries, broken.entries, after.entries) == ([("open", 0), "close"], [], [])
    assert "made-up" not in "".join(traceback.format_exception(caught.value))


def test_the_gradient_norm_and_each_groups_rate_are_logged():
    net, seen = mlp(), {}
    optimizer = torch.optim.SGD([{"params": net[0].parameters(), "lr": 0.5}, {"params": net[2].parameters()}], 0.25)
    chain = tp.Step(torch.nn.CrossEntropyLoss()) ** learn(optimizer)[:3] ** tp.GradNorm() ** tp.Optimize(optimizer)
    loggers = [lambda name, value, step: seen.update({name: value})]
    tp.Loop(tp.Epoch(chain, net, [points()]), epochs=1, loggers=loggers, progress=False).run()
    norm = torch.cat([parameter.grad.flatten() for parameter in net.parameters()]).norm().item()
    assert (seen["train/lr/0"], seen["train/lr/1"], seen["train/grad_norm"]) == (0.5, 0.25, pytest.approx(norm))


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The real client, offline, with all its files in a temporary folder."""
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "SILENT": "true", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.teardown()


def wandb_records(folder):
    """The records of the offline runs in a folder. Their files are in LevelDB's log format, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, position, record = path.read_bytes(), 7, b""
        while position + 7 <= len(data):
            if (left := -position % 32768) and left < 7:
                position += left
                continue
            length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
            record += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""


def wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_every_kind_and_leaves_the_generators_alone(wandb, tmp_path):
    logger = tp.loggers.WandB(project="test", mode="offline")
    before = random.getstate(), np.random.get_state()[1].tolist()
    loop = looped(media, loggers=[logger], hparams=HPARAMS, run_dir=tmp_path / "run [1]")
    loop.run(2)
    history = loop.run(3)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    records = list(wandb_records(tmp_path))
    logged = [wandb_items(record.history.item) for record in records if record.HasField("history")]
    losses = [(row["global_step"], row["epoch"], row["valid/loss"]) for row in logged if "valid/loss" in row]
    assert losses == list(zip([3, 6, 9], [0, 1, 2], history["valid/loss"]))
    assert all("train/loss" in row for row in logged if "valid/loss" in row)
    assert ("valid/loss", "global_step") in {(record.metric.name, record.metric.step_metric) for record in records}
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert FLAT.items() <= wandb_items(item for record in records for item in record.config.update).items()
    assert sum(next(row["train/spread.values"] for row in logged if "train/spread.values" in row)) == 3

    def stored(pattern):
        return next(tmp_path.glob(f"wandb/offline-run-*/files/{pattern}")).read_bytes()

    assert torch.equal(decoded(stored("media/images/**/*.png")), IMAGE)
    assert_is_the_sound(stored("media/audio/**/*.wav"))
    assert b"&lt;b&gt;fine" in stored("media/html/**/*.html") and stored("pipeline.txt").startswith(b"Loop")


def test_wandb_gets_neither_the_hosts_name_nor_a_token_from_the_command_line(wandb, tmp_path, monkeypatch):
    command = ["train.py", "--hf-token", "made-up-for-wandb", "--depth=18"]
    monkeypatch.setattr("sys.argv", command)
    monkeypatch.setattr("socket.gethostname", lambda: "made-up-host")
    looped(loggers=[tp.loggers.WandB(mode="offline")]).run(1)
    sent = "".join(map(str, wandb_records(tmp_path)))
    assert "--depth=18" in sent and "made-up" not in sent and sys.argv is command


def test_a_users_wandb_run_is_left_open_and_loses_no_value(wandb, tmp_path):
    with wandb.init(mode="offline") as run:
        twice = tp.Select("loss") ** tp.Log("each") ** torch.neg ** tp.Log("each")
        history = looped(twice, epochs=1, loggers=[tp.loggers.WandB(run)]).run()
        run.log({"later": 1})
        with pytest.raises(tp.PipelineError, match="a run or the options"):
            tp.loggers.WandB(run, project="other")
    logged = [wandb_items(record.history.item) for record in wandb_records(tmp_path) if record.HasField("history")]
    assert [row["train/each"] for row in logged if "train/each" in row] == history["train/each"]
    assert logged[-1]["later"] == 1


def test_wandb_hears_how_each_run_ended(wandb, tmp_path):
    for status in ENDINGS:
        run_until(status, loggers=[tp.loggers.WandB(name=status)])
    codes = {}
    for record in wandb_records(tmp_path):
        if record.HasField("run"):
            name = record.run.display_name
        elif record.HasField("exit"):
            codes[name] = record.exit.exit_code
    assert codes == {"finished": 0, "stopped": 0, "diverged": 1, "failed": 1, "interrupted": 255}


@pytest.mark.parametrize(("processes", "prefix"), [(1, ""), (1, "file://"), (2, "")])
def test_all_ranks_fail_with_a_logger_and_the_repaired_script_runs(tmp_path, monkeypatch, processes, prefix):
    def launches():
        run_dir = f"{prefix}{tmp_path}/run"
        with pytest.raises(tp.PipelineError, match="CSV could not be opened"):
            looped(pytest.fail, run_dir=run_dir, loggers=[tp.loggers.CSV(tmp_path / "a file/log.csv")]).run()
        assert len(looped(run_dir=run_dir, loggers=[tp.loggers.CSV(tmp_path / "log.csv")]).run()["train/loss"]) == 3
        with pytest.raises(tp.CheckpointError, match="already holds a run"):
            looped(run_dir=run_dir).run()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a file").touch()
    launches() if processes == 1 else tp.distributed.launch(launches, processes)


def test_what_is_cleared_after_logging_arrives_as_it_was():
    class Kept(tp.loggers.Logger):
        def image(self, name, value, step, epoch):
            kept.append(value[:, 0, 0].tolist())

        def text(self, name, value, step, epoch):
            kept.append(value)

    def log(_):
        figure.set_facecolor("red")
        tp.context().log("figure", figure)
        figure.set_facecolor("white")
        tp.context().log("texts", texts := ["a"])
        texts.clear()

    figure, kept = pytest.importorskip("matplotlib.figure").Figure((1, 1), dpi=4), []
    looped(log, epochs=1, loggers=[Kept()]).run()
    assert kept == [[255, 0, 0], "a"] * 3


def test_a_name_of_the_users_replaces_the_automatic_one_and_loads(tmp_path):
    def log(_):
        if tp.context().epoch:
            tp.context().log("lr", 7.0)
            tp.context().log("samples_per_second", 8.0)
        tp.context().log("matrix", torch.eye(2))

    for epochs in (2, 3):
        history = looped(log, epochs=epochs, run_dir=tp.RunDir(tmp_path, resume=True, source=False)).run()
        assert dict(tp.History.load(tmp_path)) == dict(history) and history["train/lr"] == [7.0] * 3 * (epochs - 1)
    with pytest.raises(KeyError, match=r"history\.last\(.*train/matrix"):
        history["train/matrix"]
