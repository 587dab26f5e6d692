"""Fine-tune all-MiniLM-L6-v2 to find the code for a description, with 1,024 pairs in a batch and 32 in memory.

pip install transformers
python examples/finetune_embeddings.py
"""

import ast
import sysconfig
from pathlib import Path

import torch
import transformers
from torch.nn import functional

import torchpipe as tp


def pairs_in(folder):
    """The first line of each function's docstring, with the function's code. No line occurs twice."""
    pairs = {}
    for node in (node for file in sorted(folder.glob("*.py")) for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)) and len(node.body) > 1:
            del node.body[0]
            pairs[docstring.splitlines()[0]] = ast.unparse(node)
    return list(pairs.items())


def encode(model, batch):
    sums = [(model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1) for tokens in batch]
    return tuple(map(functional.normalize, sums))


def in_batch_negatives(embeddings):
    lines, codes = embeddings
    return functional.cross_entropy(20 * lines @ codes.T, torch.arange(len(lines), device=lines.device))


def main(pairs, name="sentence-transformers/all-MiniLM-L6-v2", out="runs/embeddings", size=1024, updates=4, lr=1e-4):
    tp.seed(0)
    train, held_out = tp.data.split(pairs, [0.8, 0.2], seed=0)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)

    def collate(pairs):
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        return tuple(tokenizer(list(texts), max_length=most, **options) for texts, most in zip(zip(*pairs), (16, 32)))

    def recall():
        feed = tp.Feed(held_out, 32, collate=collate)
        lines, codes = tp.predict(model, feed, step=lambda model, batch: (None, encode(model, batch), None))
        return ((lines @ codes.T).argmax(1) == torch.arange(len(lines))).float().mean().item()

    before, optimizer = recall(), torch.optim.AdamW(model.train().parameters(), lr)
    loss = tp.Step(forward=encode, device="auto") ** tp.WholeBatch(in_batch_negatives)
    learn = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer) ** tp.Mean() ** tp.Log("loss")
    feed = tp.Feed(train, size, shuffle=True, drop_last=True, collate=collate)
    tp.Loop(tp.Epoch(loss**learn, model, feed, micro_batch=32), updates=updates).run()
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    return before, recall()


if __name__ == "__main__":
    scores = main(pairs_in(Path(sysconfig.get_path("stdlib"))))
    print("The right code comes first for {:.1%} of the held-out lines before, and for {:.1%} after.".format(*scores))
