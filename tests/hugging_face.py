"""Tiny Hugging Face models, and text for them."""

import torch
from torch import nn

import torchpipe as tp


def language_model(kind="GPT2", seed=0):
    import transformers as tr

    torch.manual_seed(seed)
    common = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "GPT2":
        drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return tr.GPT2LMHeadModel(tr.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=16, **drops, **common))
    if kind == "Llama":
        return tr.LlamaForCausalLM(tr.LlamaConfig(**layers, **common))
    if kind == "T5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return tr.T5ForConditionalGeneration(
            tr.T5Config(vocab_size=20, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
        )
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tr.BertForMaskedLM(tr.BertConfig(vocab_size=20, **layers, **drops))


def sentences():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 20, (length,), generator=generator) for length in (2, 3, 12, 11, 2, 7, 4, 15)]


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}


def fit(module, *data, optimizer=None, criterion=nn.CrossEntropyLoss(), epochs=1, **options):  # noqa: B008
    optimizer = optimizer or torch.optim.SGD(module.parameters(), 0.1)
    return tp.fit(module, *data, optimizer=optimizer, criterion=criterion, epochs=epochs, progress=False, **options)


def reported(run):
    """All that ``tp.check`` says."""
    report = tp.check(run)
    return " ".join([*map(str, report.findings), *report.notes])
