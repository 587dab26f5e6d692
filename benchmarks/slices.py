"""``micro_batch`` beside a hand-written accumulation loop, and WholeBatch beside sentence-transformers' cached loss.

Run ``python -m benchmarks.slices``. Each pair trains copies of one model with a fused AdamW, on one thread, and the two
take turns. Times are processor time. The activations' memory is the peak in tensors over a pass, less the gradients:
the weights and the optimizer's state are there before.
"""

import argparse
import copy
import operator
import statistics

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import torchpipe as tp
from benchmarks import loops, measuring
from benchmarks.workloads import Workload, labelled, own_loss, padded_sentences, texts

SLICES = 8


def mlp():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.GELU())]
    return Workload(nn.Sequential(*hidden, nn.Linear(512, 10)), labelled(2, 4096, 512))


def language_model():
    """Its logits are most of its activations, so joining them would show in the peak."""
    sizes = {"vocab_size": 8192, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    batches = [{"input_ids": ids, "labels": ids} for ids in texts(1, 32, 64, words=config.vocab_size)]
    return Workload(transformers.GPT2LMHeadModel(config), batches, own_loss)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def with_torchpipe(loss, model, batches, micro_batch):
    optimizer = adamw(model)
    learn = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer) ** tp.Mean() ** tp.Log("loss")
    epoch = tp.Epoch(loss**learn, model, batches, micro_batch=micro_batch)
    return lambda: epoch.run()["loss"]


def by_hand(backward, model, batches):
    """``backward(batch)`` makes the gradients, and gives the loss."""
    optimizer = adamw(model)

    def one_pass():
        total = 0
        for batch in batches:
            optimizer.zero_grad()
            total += backward(batch)
            optimizer.step()
        return float(total) / len(batches)

    return one_pass


def accumulating(workload, size):
    model = copy.deepcopy(workload.model)

    def backward(batch):
        total = 0
        for start in range(0, SLICES * size, size):
            loss = workload.loss(model, tree_map(operator.itemgetter(slice(start, start + size)), batch)) / SLICES
            loss.backward()
            total += loss.detach()
        return total

    return by_hand(backward, model, workload.batches)


def compare_times(name, ours, theirs, target, rounds):
    first, losses = [], []
    for one_pass in (theirs, ours):
        torch.manual_seed(0)
        first.append(measuring.timed(lambda one_pass=one_pass: losses.append(one_pass())))
    our_times, their_times = measuring.in_turns({"ours": ours, "theirs": theirs}, rounds).values()
    low, _, high = statistics.quantiles(map(operator.truediv, our_times, their_times))
    print(measuring.verdict(f"{name}, time", measuring.ratio(our_times, their_times), "at most", target))
    print(
        f"  quartiles {low:.2f}x and {high:.2f}x; a pass takes {statistics.median(our_times):.3f} s against "
        f"{statistics.median(their_times):.3f} s, and the first {first[1]:.3f} s against {first[0]:.3f} s; "
        f"first loss {losses[1]:.5f} against {losses[0]:.5f}",
        flush=True,
    )


def activation_bytes(one_pass, model):
    one_pass()
    with measuring.tensor_peak() as peak:
        one_pass()
    return peak.bytes - sum(parameter.nbytes for parameter in model.parameters())


def compare_slices(name, workload, rounds):
    size, loss = len(tree_leaves(workload.batches)[0]) // SLICES, loops.step_of(workload) ** tp.Select(0)
    whole, sliced = (with_torchpipe(loss, copy.deepcopy(workload.model), workload.batches, n) for n in (None, size))
    rival = accumulating(workload, size)
    compare_times(name, sliced, rival, 1.05, rounds)
    unsliced, ours, theirs = (activation_bytes(each, workload.model) for each in (whole, sliced, rival))
    print(measuring.verdict(f"{name}, memory", ours / unsliced, "at most", 0.25))
    print(f"  {ours / 2**20:.1f} MiB against {unsliced / 2**20:.1f} unsliced, and {theirs / 2**20:.1f} by hand")


def compare_whole_batch(rounds, pairs=128):
    """Sentences have 8 to 16 tokens, padded to 16. The two draw dropout in another order, so their losses differ."""
    from sentence_transformers import SentenceTransformer, util
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
    columns = [padded_sentences(pairs, 16) for _ in range(2)]
    batches = [tuple({key: column[key] for key in ("input_ids", "attention_mask")} for column in columns)]
    cached_loss = CachedMultipleNegativesRankingLoss(copy.deepcopy(model), mini_batch_size=pairs // SLICES)

    def backward(batch):
        loss = cached_loss(batch, None)
        loss.backward()
        return loss.detach()

    def encode(model, batch):
        return tuple(model(dict(column))["sentence_embedding"] for column in batch)

    def in_batch_negatives(embeddings):
        return nn.functional.cross_entropy(20 * util.cos_sim(*embeddings), torch.arange(len(embeddings[0])))

    ours = with_torchpipe(tp.Step(forward=encode) ** tp.WholeBatch(in_batch_negatives), model, batches, pairs // SLICES)
    compare_times("WholeBatch", ours, by_hand(backward, cached_loss.model, batches), 1.1, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["MLP", "GPT-2", "WholeBatch"])
    parser.add_argument("--rounds", type=int, default=25, help="WholeBatch gets an eighth of them")
    args = parser.parse_args()
    measuring.use_one_core()
    torch.manual_seed(0)
    for name, make in {"MLP": mlp, "GPT-2": language_model}.items():
        if args.only in (None, name):
            compare_slices(name, make(), args.rounds)
    if args.only in (None, "WholeBatch"):
        compare_whole_batch(max(3, args.rounds // 8))


if __name__ == "__main__":
    main()
