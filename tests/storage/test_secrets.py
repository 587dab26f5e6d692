"""No secret reaches a run folder, a logger or a message. Each test makes up its own, since a known one stays known."""

import ast
import importlib
import json
import logging
import secrets
import socket
import subprocess
import sys
import traceback
import types
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tests
import torchpipe as tp
from tests.helpers import assert_same_weights, plain_net
from tests.storage.on_disk import Died, contents, dies_in, loop_at, names
from torchpipe.utils.errors import warn
from torchpipe.utils.redaction import redact


@pytest.fixture
def word(tmp_path, monkeypatch):
    """A secret that no pattern knows by its looks."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return f"made-up-{secrets.token_hex(4)}"


def holding(folder, text):
    return [path.name for path, content in contents(folder).items() if text.encode() in content + bytes(path)]


def manifest(folder):
    return json.loads((folder / "run.json").read_bytes())


@pytest.mark.parametrize(
    "command",
    [
        "--hf-token {}",
        "--token={}",
        "--neptuneToken {} --name {}",
        "-password {}",
        "+wandb.api_key={}",
        "--set db.pass={}",
        "--data postgresql://me:{}@db:5432/rows",
        "https://store.invalid/a.tar?sv=1&sig={}&sp=r",
    ],
)
def test_the_command_line_is_recorded_without_its_secrets(tmp_path, monkeypatch, word, command):
    innocent = ["train.py", "--max-tokens", "100000000", "--tokenizer", "bert-base-uncased", "--pad-token=<pad>"]
    monkeypatch.setattr(sys, "argv", [*innocent, *command.format(word, word).split()])
    loop_at(tmp_path).run()
    assert manifest(tmp_path)["command"] == [*innocent, *command.format("***", "***").split()]
    assert holding(tmp_path, word) == []


@pytest.mark.parametrize(
    "hparams",
    [
        lambda word: {"copy": f"was {word}", "wandb": {"api_key": word}},
        lambda word: {"HF_TOKEN": word},
        lambda word: {"credentials": {"value": word}},
        lambda word: {"api_keys": [word]},
        lambda word: {"stores": [{"name": "a", "clientSecret": word}]},
        lambda word: {"trackers": [{"wandb": {"key": word}}]},
        lambda word: {"clients": [types.SimpleNamespace(password=word)]},
        lambda word: {"flags": ["--token", word]},
        lambda word: {"headers": [f"Authorization: Bearer {word}"]},
        lambda word: {"data": Path(f"sftp://me:{word}@files/data")},
        lambda word: {"data": f"sftp://me:a/{word}@files/data"},
    ],
)
def test_hparams_are_recorded_and_logged_without_their_secrets(tmp_path, caplog, word, hparams):
    stages = loop_at(None).stages
    options = {"run_dir": tp.RunDir(tmp_path, source=False), "loggers": [logging.getLogger("run")], "progress": False}
    with caplog.at_level(logging.INFO):
        history = tp.Loop(*stages, epochs=1, hparams=hparams(word), **options).run()
    assert holding(tmp_path, word) == [] and word not in f"{caplog.text} {history.hparams}"
    assert "***" in caplog.text


def test_what_only_sounds_like_a_secret_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    hparams = {
        **{"tokenizer": "bert-base-uncased", "max_tokens": 4096, "eos_token_id": 2, "key_dim": 64, "hf_token": "None"},
        **{"pad_token": "endoftext", "audio_token": "<|audio|>", "special_tokens": "['<a>', '<b>']"},
        **{"use_auth_token": True, "label_key": "fine_label", "key": "valid/accuracy", "filter_pass": "low"},
        **{"cache_key": secrets.token_hex(20), "commit": secrets.token_hex(20), "secret_bits": 100},
        **{"database": "postgres", "out": str(tmp_path), "token_file": "~/.cache/token", "columns": "['token', 'tag']"},
        **{"data": "hf://datasets/a/b@main", "server": "http://localhost:5000/@me?page=2", "git": "ssh://git@host/a"},
    }
    loop_at(tmp_path, hparams=hparams).run()
    assert manifest(tmp_path)["hparams"] == hparams


class Notify(tp.Operation):
    def __init__(self, *args, **kwargs):
        pass

    def forward(self, data):
        return data


@pytest.mark.parametrize("how", ["keyword", "dict", "url", "long", "environment", "hparams", "prefix"])
def test_an_operators_arguments_are_spelled_without_secrets(tmp_path, monkeypatch, word, how):
    if how == "environment":
        monkeypatch.setenv("SLACK_BOT_TOKEN", word)
    word = f"hf_{secrets.token_hex(17)}" if how == "prefix" else word
    notify = {
        "keyword": lambda: Notify(api_key=word),
        "dict": lambda: Notify({"password": word}),
        "url": lambda: Notify(f"amqp://me:{word}@queue"),
        "long": lambda: Notify(f"{'a' * 165} amqp://me:{word}@queue/{'b' * 50}"),
    }.get(how, lambda: Notify(word))()
    loop_at(tmp_path, notify, hparams={"token": word} if how == "hparams" else None).run()
    assert "***" in (tmp_path / "pipeline.txt").read_text() + repr(notify) and holding(tmp_path, word) == []
    assert how == "hparams" or word not in repr(notify)


def test_a_url_works_with_its_password_and_is_shown_without(tmp_path, word):
    url = f"memory://me:{word}@store/{tmp_path.name}"
    save = tp.Save(net := plain_net(), f"{url}-best/best.pt", None)
    loop = loop_at(url, save, net=net)
    loop.run()
    loop_at(tmp_path / "branch", save, net=net, start_from=url).run()
    assert_same_weights(tp.load_checkpoint(loop.run_dir, plain_net(1)), net)
    with pytest.raises(tp.CheckpointError, match=r"memory://me:\*\*\*@store.* already holds a run") as caught:
        loop_at(url, resume=False).run()
    assert word not in f"{caught.value!r} {loop.run_dir} {loop.run_dir!r} {loop} {save!r}"
    assert holding(tmp_path, word) == []
    fsspec.filesystem("memory").rm([url, f"{url}-best"], recursive=True)


def test_a_drivers_exception_is_quoted_and_chained_without_the_password(word, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError("login failed") from ValueError(f"me, {word}")

    url = f"memory://me:{word}@store/run"
    with pytest.raises(FileNotFoundError) as missing:
        tp.models.load_weights(plain_net(), f"{url}/best.pt")
    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    with pytest.raises(tp.CheckpointError, match="login failed") as refused:
        loop_at(url).run()
    with pytest.warns(tp.TorchpipeWarning) as warned:
        warn(f"me, {word}")
    printed = [*traceback.format_exception(missing.value), *traceback.format_exception(refused.value)]
    assert word not in f"{printed} {warned[0].message}"


@pytest.mark.parametrize(
    "line",
    [
        'HF_TOKEN = "{}"',
        "password: str = '{}'",
        'login(token="{}")',
        'os.environ["WANDB_API_KEY"] = "{}"',
        'os.getenv("API_KEY", "{}")',
        'parser.add_argument("--token", type=str, default="{}")',
        'os.system("hub login --token {}")',
        'config = dict(url="s3://me:{}@bucket", token=args.token, pad_token="[PAD]")',
    ],
)
def test_python_source_loses_its_secrets_and_nothing_else(word, line):
    assert ast.parse(redacted := redact(line.format(word), is_python=True)) and redacted == line.format("***")


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = os.getenv("API_KEY") or "@"',
        '\ufeffé = "é"; API_KEY = (  # it\'s long\r\n    "@"\r\n    \'@\'\r\n)',
        'DB_PASSWORD_PROD = "@"',
        'password: str = dataclasses.field(default="@")',
        'self.user, self.password = user, """@"""',
        'def connect(host="db", password=None if local else "@"): ...',
        'password = settings.get("password", "@")',
        'API_KEY_FOR_ANNA = "@A1"',
        'API_KEYS = ["@"]; exports = {"_git_credential": ["list_helpers"]}',
        'secret = SecretStr("@A1")',
        'password = getpass("Password: ") or open("password.txt").read() or vault["team"].get("PASSWORD_2")',
        'password_file = "pw.txt"; secret_name = "Prod-db-2"; token = load("gpt2-medium")',
        'credentials = root + "/sa-12a34.json"',
    ],
)
def test_a_secret_is_found_through_any_python_expression(word, line):
    assert redact(line.replace("@", word), is_python=True) == line.replace("@A1", "@").replace("@", "***")


def test_the_examples_are_copied_as_they_are():
    for path in (Path(tests.__file__).parents[1] / "examples").glob("*.py"):
        assert redact(path.read_text(), is_python=True) == path.read_text()


@pytest.fixture
def project(tmp_path, monkeypatch, word):
    """A script that has imported two modules."""
    folder = tmp_path / "project"
    (folder / "configs").mkdir(parents=True)
    (folder / "train.py").write_text(f'login("{word}")\nlogin(token="{word}-2")\n')
    (folder / "own_model.py").write_text("WIDTH = 8\n")
    (folder / "own_keys.py").write_text(f'API_KEY = "{word}"\n')
    (folder / "configs/a.yaml").write_text(f"lr: 0.1\nwandb:\n  api_key: {word}-3\n")
    (folder / "configs/.env").write_text("A=1\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(folder / "train.py")))
    modules = [importlib.import_module(name) for name in ("own_model", "own_keys")]
    yield folder
    for module in modules:
        del sys.modules[module.__name__]


def test_the_script_and_tracked_imports_are_copied(project, tmp_path, word):
    loop_at(tmp_path / "no git", source=True).run()
    for command in (["init"], ["add", "own_model.py"]):
        subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
    loop_at(tmp_path / "git", source=True).run()
    assert names(tmp_path / "no git/source", "*.py") == ["train.py"]
    assert names(tmp_path / "git/source", "*.py") == ["own_model.py", "train.py"]
    assert (tmp_path / "git/source/train.py").read_text() == 'login("***")\nlogin(token="***")\n'


def test_a_list_of_paths_is_copied(project, word):
    loop_at(run := project / "configs/run", source=[project / "own_model.py", project / "configs"]).run()
    assert names(run / "source", "**/*.*") == [".copied-by-torchpipe", "a.yaml", "own_model.py"]
    assert (run / "source/configs/a.yaml").read_text() == "lr: 0.1\nwandb:\n  api_key: ***\n"
    with pytest.raises(tp.PipelineError, match=r"source= names .*gone.py"):
        tp.RunDir(run, source=[project / "gone.py"])


def test_the_hosts_name_is_nowhere(tmp_path, monkeypatch, word):
    monkeypatch.setattr(socket, "gethostname", lambda: word)
    loop_at(tmp_path).run()
    assert holding(tmp_path, word) == []


def test_a_folder_with_the_hosts_name_and_a_token_resumes_and_passes_neither_on(tmp_path, word):
    """As layout 2 has them."""
    with pytest.raises(Died):
        loop_at(tmp_path, dies_in(2), epochs=4, keep=1).run()
    (events,), (checkpoint,) = tmp_path.glob("events.*"), tmp_path.glob("checkpoints/*")
    _, _, _, seconds, mark = events.name.split(".")
    renamed = events.rename(tmp_path / f"events.out.tfevents.{int(seconds) - 1}.zone.{word}.{mark}")
    state = torch.load(checkpoint, weights_only=True)
    state["logs"][renamed.name] = state["logs"].pop(events.name)
    torch.save(state, checkpoint)
    (tmp_path / "run.json").write_text(json.dumps({**manifest(tmp_path), "version": 2, "command": ["--token", word]}))
    loop_at(tmp_path, dies_in(None), epochs=3, keep=1).run()
    loop_at(tmp_path, dies_in(None), epochs=4, keep=1).run()
    board = EventAccumulator(str(tmp_path), {"tensors": 0}, purge_orphaned_data=False).Reload()
    assert [event.step for event in board.Tensors("train/loss")] == [5, 10, 15, 20]
    assert holding(tmp_path, word) == [renamed.name]


def test_an_operator_keeps_its_token_to_itself_and_may_get_a_new_one(tmp_path, word):
    class Client(Notify):
        def __init__(self, api_key):
            self.api_key = api_key

    loop_at(tmp_path, Client(f"{word}-1"), epochs=1).run()
    loop_at(tmp_path, client := Client(f"{word}-2")).run()
    assert client.api_key == f"{word}-2" and holding(tmp_path, word) == []
