"""Sequence to sequence, with BLEU on generated text. It needs `pip install transformers sacrebleu`.

Training uses the model's own loss. `valid_step` generates instead, and returns a list of strings for each side. The
metric gets the whole epoch's strings at once. A tiny BART learns to reverse digits here; with a pretrained model,
`decode` is the tokenizer's `batch_decode`.
"""

import sacrebleu
import torch
import transformers

import torchpipe as tp

tp.seed(0)

PAD, START, END = 10, 11, 12


def reversal(length):
    numbers, end = torch.randperm(10)[:length], torch.tensor([END])
    source, target = torch.cat([numbers, end]), torch.cat([numbers.flip(0), end])
    return {"input_ids": source, "attention_mask": torch.ones_like(source), "labels": target}


def collate(pairs):
    return tp.data.pad_collate(pairs, value={"input_ids": PAD, "labels": -100})


def decode(rows):
    return [" ".join(str(token) for token in row if 0 <= token < PAD) for row in rows.tolist()]


def generate(model, batch):
    tokens = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=7)
    return None, decode(tokens), decode(batch["labels"])


def bleu(outputs, references):
    return sacrebleu.corpus_bleu(outputs, [references]).score


model = transformers.BartForConditionalGeneration(transformers.BartConfig(
    vocab_size=13, d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=64, decoder_ffn_dim=64,
    encoder_attention_heads=4, decoder_attention_heads=4, max_position_embeddings=8, dropout=0.0, init_std=0.1,
    pad_token_id=PAD, decoder_start_token_id=START, eos_token_id=END, forced_eos_token_id=None,
))
pairs = [reversal(4 + number % 2) for number in range(1100)]

history = tp.fit(
    model, pairs[:1000], pairs[1000:], collate=collate, optimizer=torch.optim.AdamW(model.parameters(), 0.005),
    valid_step=generate, valid_metrics={"bleu": bleu}, monitor="bleu", mode="max", restore=True, epochs=6,
)
