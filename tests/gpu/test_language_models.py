"""Hugging Face models are recorded without a warning, and follow their eager runs."""

import pytest
import torch

from tests.gpu.helpers import assert_recorded_and_as_eager

pytestmark = pytest.mark.cuda

SIZES = {"vocab_size": 80, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def padded(classifies=False):
    mask = torch.arange(16) < torch.tensor([[16], [11], [16], [14]])
    return [
        {
            "input_ids": ids,
            "attention_mask": mask.long(),
            "labels": ids[:, 0] % 2 if classifies else ids.where(mask, -100),
        }
        for ids in (torch.randint(3, 80, (4, 16)) for _ in range(10))
    ]


def bert(transformers):
    config = transformers.BertConfig(intermediate_size=128, **SIZES)
    return transformers.BertForSequenceClassification(config), padded(classifies=True)


def gpt2(transformers):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **SIZES)), padded()


def llama(transformers):
    config = transformers.LlamaConfig(intermediate_size=128, use_cache=False, **SIZES)
    return transformers.LlamaForCausalLM(config), padded()


def lora(transformers):
    peft, (net, batches) = pytest.importorskip("peft"), llama(transformers)
    return peft.get_peft_model(net.bfloat16(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1)), batches


@pytest.mark.parametrize("build", [bert, gpt2, llama, lora])
def test_it_is_recorded_and_follows_the_eager_run(build, monkeypatch):
    transformers = pytest.importorskip("transformers")
    assert_recorded_and_as_eager(lambda: (*build(transformers), None), "bf16", monkeypatch)
