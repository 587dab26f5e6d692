"""Eleven kinds of model at sizes for a GPU. ``MODELS[name](small)`` gives a Workload whose tensors lie on the CPU.

With ``small`` it is a tiny instance of the same kind, with six batches. Only torchvision and transformers are needed.
"""

import functools

import torch
from torch import nn

from benchmarks.workloads import (
    GraphNet,
    Recurrent,
    Workload,
    burgers,
    classify_with_own_loss,
    labelled,
    labelled_graph,
    next_words,
    normed_layer,
    own_loss,
    padded_sentences,
    texts,
)

FEW_BATCHES, FEW_WORDS = 6, 32


def mlp(small):
    features, width = (12, 8) if small else (784, 128)
    batches = labelled(FEW_BATCHES, 8, features) if small else labelled(200, 128, features)
    return Workload(nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, 10)), batches)


def tabular(small):
    if small:
        return Workload(nn.Sequential(*normed_layer(6, 8), nn.Linear(8, 10)), labelled(FEW_BATCHES, 8, 6))
    model = nn.Sequential(*normed_layer(40, 128), *normed_layer(128, 128), nn.Linear(128, 10))
    return Workload(model, labelled(200, 128, 40))


def physics(small):
    width, layers, count, points = (8, 1, FEW_BATCHES, 16) if small else (64, 3, 100, 256)
    hidden = [part for before in [2, *[width] * (layers - 1)] for part in (nn.Linear(before, width), nn.Tanh())]
    batches = [(torch.rand(points, 2), torch.rand(points // 4, 2), torch.rand(points // 4, 1)) for _ in range(count)]
    return Workload(nn.Sequential(*hidden, nn.Linear(width, 1)), batches, burgers)


def lstm(small):
    if small:
        return Workload(Recurrent(nn.LSTM, FEW_WORDS, 8), next_words(texts(FEW_BATCHES, 4, 5, words=FEW_WORDS)))
    return Workload(Recurrent(nn.LSTM, 10_000, 256, layers=2), next_words(texts(50, 32, 36, words=10_000)))


def graphs(small):
    """Each size recurs in every pass, and with ``small`` also within one."""
    if small:
        shapes = [labelled_graph(nodes) for nodes in (9, 11, 13)]
        again = [((torch.randn_like(x), edges.flip(0)), labels.flip(0)) for (x, edges), labels in shapes]
        return Workload(GraphNet(8, layers=1), shapes + again)
    return Workload(GraphNet(), [labelled_graph(nodes) for nodes in (torch.randperm(400)[:100] + 200).tolist()])


def resnet(small, *, count, size, side):
    from torchvision.models.resnet import BasicBlock, resnet18

    if not small:
        return Workload(
            resnet18(num_classes=10), labelled(count, size, 3, side, side), has_images=True, precision="bf16"
        )
    stem = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    shortcut = nn.Sequential(nn.Conv2d(8, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    model = nn.Sequential(*stem, BasicBlock(8, 8), BasicBlock(8, 8, 2, shortcut), *head)
    side = min(side // 4, 16)
    return Workload(model, labelled(FEW_BATCHES, 4, 3, side, side), has_images=True, precision="bf16")


def _sizes(words, width, layers, heads):
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def bert(small):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(**_sizes(FEW_WORDS, 8, 1, 2) if small else _sizes(30_522, 256, 4, 4))
    size, lengths = (4, [5, 7, 9] * 2) if small else (32, list(range(40, 136, 8)) * 2)
    batches = [padded_sentences(size, length, config.vocab_size) for length in lengths]
    return Workload(BertForSequenceClassification(config), batches, classify_with_own_loss, precision="bf16")


def _causal(model, small, *shape):
    ids = texts(*(FEW_BATCHES, 2, 6) if small else shape, words=model.config.vocab_size)
    return Workload(model, [{"input_ids": each, "labels": each} for each in ids], own_loss, precision="bf16")


def _llama(small, width):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = _sizes(FEW_WORDS, 8, 1, 2) if small else _sizes(8000, width, 4, width // 64)
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes))


def llama(small):
    return _causal(_llama(small, 256), small, 20, 8, 256)


class LowRank(nn.Module):
    """A frozen linear layer, and a trained one of low rank beside it."""

    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        output = self.base(x)
        return output + self.up(self.down(x.to(self.down.weight.dtype))).to(output.dtype)


def lora(small):
    model, rank = _llama(small, 1024).bfloat16().requires_grad_(False), 2 if small else 8
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj, rank), LowRank(attention.v_proj, rank)
    return _causal(model, small, 20, 4, 256)


def gpt2(small):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": FEW_WORDS, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes if small else {"n_layer": 4})
    return _causal(GPT2LMHeadModel(config), small, 10, 16, 1024)


MODELS = {
    "MLP": mlp,
    "Tabular": tabular,
    "Physics": physics,
    "LSTM": lstm,
    "Graphs": graphs,
    "ResNet-32px": functools.partial(resnet, count=20, size=128, side=32),
    "ResNet-224px": functools.partial(resnet, count=6, size=256, side=224),
    "BERT": bert,
    "Llama": llama,
    "LoRA": lora,
    "GPT-2": gpt2,
}
