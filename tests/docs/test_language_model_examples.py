"""examples/finetune_lora.py and examples/pretrain_gpt.py."""

import itertools
import json
import math
import runpy
import weakref
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchpipe as tp
from tests.helpers import assert_same_weights, sgd
from tests.loggers.test_loggers import events

LORA, GPT = (Path(__file__).parents[2] / "examples" / name for name in ("finetune_lora.py", "pretrain_gpt.py"))
finetune_lora, pretrain_gpt = (SimpleNamespace(**runpy.run_path(str(path))) for path in (LORA, GPT))
DISTILGPT2 = "distilbert/distilgpt2"
TEXTS = [f"Zorb number {n} is {'very ' * (n % 5)}blue." for n in range(30)]
WEIGHTS = "adapter/adapter_model.safetensors"
TORCHRUN = """
import os, torch.distributed.run
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.distributed.run.main()
"""


def words(*arguments):
    return " ".join(map(str, arguments)).split()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a GPT-2 of a few words, which has dropout, and the texts as JSON Lines."""
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(TEXTS, 280, show_progress=False)
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=16, n_layer=1, n_head=2, **ends)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return folder


def test_distilgpt2_learns_and_its_best_adapter_loads_with_the_logged_perplexity(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = "--updates 3 --validate-every 2 --accumulate 2 --tokens 24 --lr 0.003 --prompt Zorb"
    history = finetune_lora.main(words(tmp_path / "texts.txt", "--out", tmp_path / "run", options))
    assert history.steps("valid/perplexity") == [4, 6]

    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    held_out = datasets.Dataset.from_dict({"text": TEXTS}).train_test_split(test_size=0.1, seed=0)["test"]["text"]
    rows = [tokenizer(text + tokenizer.eos_token, return_tensors="pt")["input_ids"] for text in held_out]

    @torch.no_grad()
    def perplexity():
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
        return math.exp(total / sum(row.numel() - 1 for row in rows))

    assert perplexity() == pytest.approx(min(history["valid/perplexity"]), rel=1e-4)
    with model.disable_adapter():
        assert perplexity() > 2 * min(history["valid/perplexity"])
    read = events(tmp_path / "run")
    assert [each.tensor_proto.string_val[0][:4] for each in read.Tensors("samples/text_summary")] == [b"Zorb"] * 2
    assert len(read.Scalars("train/tokens_per_second")) == 2
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*")) < 20e6  # the model has 330 MB


def test_lora_equals_a_plain_loop_over_joined_batches(tiny, tmp_path):
    args = finetune_lora.parse(words(tiny / "texts.jsonl", "--out", tmp_path, "--updates 10 --accumulate 3 --lr 0.01"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    rows = finetune_lora.tokenized(datasets.Dataset.from_dict({"text": TEXTS}), tokenizer, 64).to_list()
    groups = [rows[:1], rows[1:9], rows[9:12], rows[12:14], rows[14:15], rows[15:]]

    def start():
        torch.manual_seed(0)
        model = finetune_lora.with_lora(tiny, 4).double()
        for module in model.modules():
            module.p = 0.0
        return model

    model, batches = start(), [finetune_lora.pad(group) for group in groups]
    finetune_lora.finetune(model, batches, batches[:1], lambda prompts: prompts, args)

    plain = start()
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01, weight_decay=0)
    cosine = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 10)
    for joined in [rows[:12], rows[12:]] * 5:
        optimizer.zero_grad()
        plain(**finetune_lora.pad(joined)).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        cosine.step()
    assert_same_weights(model, plain, tolerance=1e-5)


def test_logits_that_nothing_needs_are_freed_before_backward_and_the_loss_is_still_per_token(tiny):
    model, logits, alive = transformers.AutoModelForCausalLM.from_pretrained(tiny, resid_pdrop=0), [], []
    model.transformer.drop.p = model.transformer.h[0].attn.attn_dropout.p = 0.0
    rows = [{"input_ids": torch.randint(50, (length,)).tolist()} for length in (2, 30, 5)]
    expected = model(**finetune_lora.pad(rows)).loss.item()
    model.register_forward_hook(lambda *call: logits.append(weakref.ref(call[2].logits)))
    model.transformer.ln_f.weight.register_hook(lambda _: alive.append(logits[-1]() is not None))
    history = tp.fit(model, rows, batch_size=2, collate=finetune_lora.pad, optimizer=sgd(model, 0.0), epochs=1)
    assert alive == [False, False] and history["train/loss"] == pytest.approx([expected])


def test_after_sigkill_the_adapter_is_the_unbroken_runs_byte_for_byte(tiny, tmp_path, python):
    options = "--updates 12 --validate-every 4 --accumulate 2 --tokens 64 --lr 0.01"
    arguments = words(tiny / "texts.jsonl", "--model", tiny, options, "--out")
    python.code(LORA.read_text("utf-8"), *arguments, tmp_path / "killed", killed_at=7)
    early, updates = (tmp_path / "killed" / WEIGHTS).read_bytes(), []
    with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
        resumed = finetune_lora.main([*arguments, str(tmp_path / "killed")])
    unbroken = finetune_lora.main([*arguments, str(tmp_path / "whole")])
    assert len(updates) == 8 and dict(resumed) == dict(unbroken)
    assert (tmp_path / "killed" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes() != early


@pytest.mark.parametrize("longest", [2, 5, 64])
def test_each_token_of_a_long_text_is_a_label_once(tiny, longest):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    rows = finetune_lora.tokenized(datasets.Dataset.from_dict({"text": TEXTS[4:5]}), tokenizer, longest)
    labels = finetune_lora.pad(rows)["labels"]
    assert labels.shape[1] <= longest
    assert labels[:, 1:][labels[:, 1:] != -100].tolist() == tokenizer(TEXTS[4] + tokenizer.eos_token)["input_ids"][1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffé\u2028one \r\n\r\n007\r\n"),
        ("a [1].JSONL", '\ufeff{"id": 1, "text": "é\u2028one"}\r\n\r\n{"text": "007", "id": "b"}'),
    ],
)
def test_texts_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert finetune_lora.read_texts(tmp_path / name, "text", "utf-8-sig") == ["é\u2028one", "007"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"caf\xe9", "--encoding"),
        ("a.txt", "one\ntwo".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt", b"only one\n\n", "has 1"),
        ("a.csv", b"text\none\ntwo", "neither a .txt nor a .jsonl"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1 is not JSON"),
        ("a.json", b'[{"text": "a"}]', "line 1 is no object"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', r"line 3 has no text in 'text'. Its keys are \['body'\]"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune_lora.main([str(tmp_path / name)])


@pytest.fixture
def corpus(tmp_path):
    """Arguments for a tiny GPT on a file of letters and a longer one of digits."""
    (tmp_path / "letters.txt").write_text("abcdefg" * 300)
    (tmp_path / "digits.txt").write_text("01234" * 2000)
    options = "--weights 3 1 --context 8 --width 32 --layers 1 --buffer 50 --updates 30 --validate-every 10 --lr 0.02"
    return words(tmp_path / "letters.txt", tmp_path / "digits.txt", options, "--prompt a")


def test_the_mix_has_the_weights_shares_of_tokens(corpus):
    train, valid = pretrain_gpt.feeds(pretrain_gpt.parse(corpus))
    inputs, targets = map(torch.cat, zip(*itertools.islice(train, 100)))
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    assert (inputs >= ord("a")).float().mean() == pytest.approx(0.75, abs=0.04)
    assert sum(len(rows) for rows, _ in valid) == 2100 // 20 // 9 + 10_000 // 20 // 9


@pytest.mark.parametrize("training", [True, False])
def test_the_gpt_sees_no_later_token(training):
    model, ids = pretrain_gpt.GPT(8, 64, 2).train(training), torch.randint(256, (3, 8))
    with torch.no_grad():
        torch.testing.assert_close(model(ids)[:, :, :5], model(ids[:, :5]))


def test_the_gpt_learns_resumes_and_is_the_same_under_torchrun(corpus, tmp_path, python):
    def trained(name):
        return tp.load_checkpoint(tmp_path / name, pretrain_gpt.GPT(8, 32, 1))

    history = pretrain_gpt.main(words(*corpus, "--out", tmp_path / "whole"))
    assert history["valid/bits_per_byte"][-1] < 0.5

    updates = itertools.count(1)
    with register_optimizer_step_post_hook(lambda *_: next(updates) == 15 and 1 / 0):
        with pytest.raises(ZeroDivisionError):
            pretrain_gpt.main(words(*corpus, "--out", tmp_path / "parts"))
        pretrain_gpt.main(words(*corpus, "--out", tmp_path / "parts"))
    assert next(updates) - 1 == 15 + 20
    assert_same_weights(trained("parts"), trained("whole"))

    options = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    options += " --start-method=fork --run-path"  # so that the ranks need not import torch again
    output = python.code(TORCHRUN, *words(options, GPT, *corpus, "--batch-size 8 --out", tmp_path / "two"))
    assert len(output.splitlines()) == 3  # one sample at each validation
    losses = [event.value for event in events(tmp_path / "two").Scalars("valid/loss")]
    assert losses == pytest.approx(history["valid/loss"], rel=1e-3)
