"""Feed against DataLoader and torch-utils' BatchGenerator, on the same data: ``python -m benchmarks.feeds``.

Contenders take turns, one pass each, and the median pass counts. The consumer does nothing.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torchpipe as tp
from benchmarks import fashion
from benchmarks.contenders import now
from torchpipe.data.cursor import Cursor

BATCH = 64


def drain(batches):
    return sum(len(batch["labels"] if isinstance(batch, dict) else batch[1]) for batch in batches)


def generator_pass(generator):
    """BatchGenerator gives arrays that it will overwrite. As in its own trainer, each becomes a tensor."""
    for _ in range(generator.step_per_epoch):
        inputs, targets = generator.next_batch()
        yield torch.from_numpy(inputs), torch.from_numpy(targets)


def race(contenders, rounds, pause=0.0):
    """Each contender's samples per second. The first round is a warm-up."""
    rates = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, one_pass in contenders.items():
            time.sleep(pause)  # lets the contender before finish what it was prefetching
            began = time.perf_counter()
            count = drain(one_pass())
            rates[name].append(count / (time.perf_counter() - began))
    return {name: statistics.median(found[1:]) for name, found in rates.items()}


def report(title, rates, targets):
    print(f"\n{title}")
    for name, rate in rates.items():
        print(f"  {name:<58}{rate:>12,.0f} samples/s")
    best = {kind: max(rate for name, rate in rates.items() if name.startswith(kind)) for kind in ("Feed", *targets)}
    for kind, target in targets.items():
        print(f"  best Feed / best {kind}: {best['Feed'] / best[kind]:.2f}x{f' (target {target}x)' if target else ''}")


def bare_pass(x, y):
    for rows in torch.randperm(len(y)).split(BATCH):
        yield x.index_select(0, rows), y.index_select(0, rows)


def in_memory(x, y):
    from torch_utils.batch import BatchGenerator

    with contextlib.ExitStack() as stack:
        contenders = {
            "Feed": tp.Feed((x, y), BATCH, shuffle=True).__iter__,
            "DataLoader": DataLoader(TensorDataset(x, y), BATCH, shuffle=True).__iter__,
        }
        contenders["index_select"] = functools.partial(bare_pass, x, y)
        for prefetch in (False, True):
            generator = stack.enter_context(BatchGenerator(x.numpy(), y.numpy(), BATCH, prefetch=prefetch))
            contenders[f"BatchGenerator(prefetch={prefetch})"] = functools.partial(generator_pass, generator)
        targets = {"DataLoader": None, "BatchGenerator": 1, "index_select": 0.87}
        report("Fashion-MNIST in memory, batch 64", race(contenders, 15), targets)


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y.tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def at_every_setting(data, stack):
    """A Feed and a DataLoader over ``data``, without workers and with two."""
    contenders = {}
    for workers in (0, 2):
        feed = stack.enter_context(tp.Feed(data, BATCH, shuffle=True, workers=workers))
        loader = DataLoader(data, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
        contenders[f"Feed(workers={workers})"] = feed.__iter__
        contenders[f"DataLoader(num_workers={workers})"] = loader.__iter__
    return contenders


def cheap_dataset(x, y):
    """The worst case for a Feed: a sample costs less than seeding it would."""
    with contextlib.ExitStack() as stack:
        rates = race(at_every_setting(Rows(x, y), stack), 7)
    report("The same through a Dataset that only indexes", rates, {"DataLoader": 0.95})


def arrived(batches, device):
    for batch in batches:
        yield [part.to(device, non_blocking=True) for part in batch]
    now(device)


def onto_device(x, y, device, rounds=5):
    """Until the last batch lies on the device, against a DataLoader that pins. Gives each case's ratio."""
    pictures = Rows(torch.randint(256, (len(y) // 20, 3, 224, 224), dtype=torch.uint8), y[: len(y) // 20])
    cases = {"tensors": (TensorDataset(x, y), 0), "a Dataset": (Rows(x, y), 0), "pictures, 2 workers": (pictures, 2)}
    ratios = {}
    for name, (data, workers) in cases.items():
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device.type == "cuda"}
        loader = DataLoader(data, BATCH, shuffle=True, **options)
        with tp.Feed(data, BATCH, shuffle=True, workers=workers, device=device) as feed:
            sources = {"Feed": feed, "DataLoader": loader}
            rates = race({kind: functools.partial(arrived, each, device) for kind, each in sources.items()}, rounds)
        report(f"Onto {device}: {name}", rates, {"DataLoader": None})
        ratios[name] = rates["Feed"] / rates["DataLoader"]
    return ratios


def hugging_face(x, y, count=20_000, length=128):
    import datasets

    tokens = np.random.default_rng(0).integers(30_000, size=(count, length))
    columns = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": y[:count].numpy()}
    with contextlib.ExitStack() as stack:
        rates = race(at_every_setting(datasets.Dataset.from_dict(columns).with_format("torch"), stack), 5)
    report(f"A Hugging Face dataset of {length} tokens a row, in torch format", rates, {"DataLoader": 1})


def sentences(count, longest=256):
    """Token sequences whose lengths are log-normal, with a median of 40. Token 0 is for padding."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(40), 0.7, count).clip(4, longest).astype(int)
    return list(torch.from_numpy(generator.integers(1, 1000, lengths.sum())).split(lengths.tolist()))


def text(x, y, count=1000, size=16):
    """One pass of a small causal transformer for each way to batch the same text."""
    rows = sentences(count)
    lengths = [len(row) for row in rows]
    padded = functools.partial(tp.Feed, rows, collate=tp.data.pad_collate, seed=0)
    feeds = {
        "plain padding": padded(size, shuffle=True),
        "by_length(batch_size=16)": padded(batch_sampler=tp.data.by_length(lengths, batch_size=size)),
        "by_length(tokens=1024)": padded(batch_sampler=tp.data.by_length(lengths, tokens=1024)),
        "pack(64)": tp.Feed(tp.data.pack(rows, 64), size, shuffle=True, buffer=256, seed=0),
    }
    embedding, head = torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 1000)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([embedding, layer, head]).parameters())

    def train(feed):
        for batch in feed:
            mask = torch.nn.Transformer.generate_square_subsequent_mask(batch.shape[1] - 1)
            scores = head(layer(embedding(batch[:, :-1]), mask, is_causal=True))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0).backward()
            optimizer.step()
            yield batch, batch.nonzero()  # so that the race counts real tokens

    rates = race({name: functools.partial(train, feed) for name, feed in feeds.items()}, 3)
    print("\nTraining on text")
    for name, feed in feeds.items():
        tokens = torch.cat([batch.flatten() for batch in feed])
        share, ratio = tokens.count_nonzero() / len(tokens), rates[name] / rates["plain padding"]
        print(f"  {name:<28}{share:>5.0%} real tokens{rates[name]:>10,.0f} of them a second  {ratio:.2f}x")


def text_growth():
    builders = {
        "by_length": lambda rows: tp.Feed(
            rows, batch_sampler=tp.data.by_length(map(len, rows), tokens=1024), collate=tp.data.pad_collate
        ),
        "pack with a buffer": lambda rows: tp.Feed(tp.data.pack(rows, 64), BATCH, shuffle=True, buffer=256),
    }
    texts = [sentences(count) for count in (3_000, 30_000)]
    documents = [[torch.zeros(count, dtype=torch.long)] for count in (200_000, 2_000_000)]
    cases = {name: (build, texts) for name, build in builders.items()}
    cases["pack of one document"] = lambda rows: tp.Feed(tp.data.pack(rows, 128), 8), documents
    cases["pack of one streamed document"] = lambda rows: tp.Feed(tp.data.pack(iter(rows), 128), 8), documents
    for name, (build, corpora) in cases.items():
        times, peaks = [[], []], []
        for _ in range(3):
            for rows, found in zip(corpora, times):
                began = time.perf_counter()
                sum(1 for _ in build(rows))
                found.append(time.perf_counter() - began)
        for rows in corpora:
            tracemalloc.start()
            sum(1 for _ in build(rows))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        small, large = map(statistics.median, times)
        print(f"  ten times the text, {name}: {large / small:.1f}x the time, {peaks[1] / peaks[0]:.1f}x Python's peak")


def decode(path):
    """How a Dataset is usually written. Height, width, channel: the layout that costs nothing."""
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


class Photos(Dataset):
    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.from_numpy(decode(self.paths[index])).permute(2, 0, 1), self.labels[index]


def decode_channels_first(path):
    return decode(path).transpose(2, 0, 1)


def write_jpegs(x, folder, count):
    """Three garments as the colour planes of each, enlarged to 224x224."""
    pixels, paths = x[: 3 * count].mul(255).byte().view(count, 3, 28, 28).permute(0, 2, 3, 1).numpy(), []
    for number, image in enumerate(pixels):
        paths.append(str(Path(folder, f"{number}.jpg")))
        Image.fromarray(image).resize((224, 224), Image.BICUBIC).save(paths[-1], quality=85)
    return paths


def jpegs(x, y, count=4096):
    from torch_utils.batch import BatchGenerator

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        paths, labels, contenders = write_jpegs(x, folder, count), y[:count].tolist(), {}
        for workers, prefetch in ((1, True), (2, False), (2, True)):
            generator = BatchGenerator(
                paths, labels, BATCH, decode_channels_first, num_workers=workers, prefetch=prefetch
            )
            name = f"BatchGenerator(num_workers={workers}, prefetch={prefetch})"
            contenders[name] = functools.partial(generator_pass, stack.enter_context(generator))
        images = tp.data.Images(paths, labels)
        for data, workers in ((Photos(paths, labels), n) for n in (0, 2, 3)):
            loader = DataLoader(data, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
            contenders[f"DataLoader(num_workers={workers}, persistent)"] = loader.__iter__
        loader = DataLoader(images, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
        contenders["DataLoader(tp.data.Images, num_workers=2, persistent)"] = loader.__iter__
        for name, data, option in (
            ("Images", images, "workers"),
            ("Images", images, "threads"),
            ("the plain Dataset", Photos(paths, labels), "threads"),
        ):
            feed = stack.enter_context(tp.Feed(data, BATCH, shuffle=True, **{option: 2}))
            contenders[f"Feed({name}, {option}=2)"] = feed.__iter__
        rates = race(contenders, 5, pause=0.1)
        report("224x224 JPEGs to uint8 (64, 3, 224, 224)", rates, {"DataLoader": 1.7, "BatchGenerator": 1})


def growth(x, y):
    import psutil

    print("\nGrowth")
    # Both are too large for the processor's cache, which would otherwise flatter the smaller.
    tables = [(torch.rand(rows, 20), torch.zeros(rows)) for rows in (500_000, 5_000_000)]
    feeds = {len(table[0]): tp.Feed(table, BATCH, shuffle=True) for table in tables}
    small, large = race({rows: feed.__iter__ for rows, feed in feeds.items()}, 5).values()
    print(f"  time for ten times the rows: {10 * small / large:.1f}x")
    text_growth()
    me = psutil.Process()
    for name, options, rows in (
        ("tensors", {}, len(x)),
        ("threads=2", {"threads": 2, "transform": torch.neg}, 2048),
        ("workers=2", {"workers": 2, "transform": torch.neg}, 2048),
    ):
        with tp.Feed(x[:rows], BATCH, shuffle=True, **options) as feed:
            sizes = []
            for _ in range(100):
                sum(1 for _ in feed)
                sizes.append(sum(process.memory_info().rss for process in (me, *me.children())))
        print(f"  memory from pass 10 to pass 100, {name}: {(sizes[-1] - sizes[9]) / 2**20:+.1f} MiB")
    ready, times = [None] * 100_000, []
    for _ in range(9):
        began = time.perf_counter()
        for _ in Cursor(ready, training=True).open():
            pass
        times.append((time.perf_counter() - began) / len(ready))
    print(f"  an Epoch's cost per batch of a list: {statistics.median(times) * 1e6:.2f} us")


def main():
    parts = {"memory": in_memory, "dataset": cheap_dataset, "hugging-face": hugging_face, "jpegs": jpegs}
    parts |= {"text": text, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default=fashion.ROOT, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    (x, y), _ = fashion.load(arguments.root)
    for name, part in parts.items():
        if arguments.only in (None, name):
            part(x, y)


if __name__ == "__main__":
    main()
