"""Small instances of ordinary models, for ``benchmarks.suite``. Their data is random: only the time matters."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

WORDS = 1000


def classify(model, batch):
    logits = model(batch[0])
    return functional.cross_entropy(logits, batch[1]), logits, batch[1]


def classify_with_own_loss(model, batch):
    output = model(**batch)
    return output.loss, output.logits, batch["labels"]


def own_loss(model, batch):
    return model(**batch).loss


class Workload(NamedTuple):
    """A model, the batches of one pass, and ``forward(model, batch)``.

    That gives the loss, or ``(loss, logits, labels)`` if the model classifies. ``precision`` is as a Step's.
    """

    model: nn.Module
    batches: list
    forward: Callable = classify
    has_images: bool = False
    precision: str | None = None

    @property
    def classifies(self):
        return self.forward in (classify, classify_with_own_loss)

    def loss(self, model, batch):
        output = self.forward(model, batch)
        return output[0] if self.classifies else output


def labelled(count, *shape):
    return [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(count)]


def texts(count, *shape, words=WORDS):
    return [torch.randint(words, shape) for _ in range(count)]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": WORDS, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    return Workload(GPT2LMHeadModel(config), [{"input_ids": ids, "labels": ids} for ids in texts(6, 8, 64)], own_loss)


def padded_sentences(count, length, words=WORDS):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (count, 1))
    ids = torch.randint(words, (count, length))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.randint(2, (count,))}


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    batches = [padded_sentences(8, length) for length in (torch.randperm(48)[:20] + 17).tolist()]
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    return Workload(
        BertForSequenceClassification(BertConfig(vocab_size=WORDS, **sizes)), batches, classify_with_own_loss
    )


def resnet():
    from torchvision.models import resnet18

    return Workload(resnet18(num_classes=10), labelled(3, 16, 3, 32, 32), has_images=True)


def mobilenet():
    from torchvision.models import mobilenet_v2

    stages = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2], [6, 64, 1, 2]]
    model = mobilenet_v2(num_classes=10, inverted_residual_setting=stages)
    return Workload(model, labelled(3, 16, 3, 64, 64), has_images=True)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 16), self.block(16, 32), self.block(32, 64)])
        self.up = nn.ModuleList([self.block(96, 32), self.block(48, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    @staticmethod
    def block(before, after):
        first = nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU()
        return nn.Sequential(*first, nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU())

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def unet():
    batches = [(torch.randn(8, 3, 32, 32), torch.randint(4, (8, 32, 32))) for _ in range(5)]
    return Workload(UNet(), batches, has_images=True)


class Recurrent(nn.Module):
    def __init__(self, kind, words=WORDS, width=128, layers=1):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.rnn = kind(width, width, layers, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0]).flatten(0, 1)


def next_words(batches):
    return [(ids[:, :-1].contiguous(), ids[:, 1:].flatten()) for ids in batches]


def lstm():
    return Workload(Recurrent(nn.LSTM), next_words(texts(10, 16, 33)))


def gru():
    return Workload(Recurrent(nn.GRU), next_words(texts(10, 16, 33)))


def mlp():
    return Workload(nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), labelled(200, 64, 784))


def normed_layer(before, after):
    return nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU(), nn.Dropout(0.1)


def tabular():
    model = nn.Sequential(*normed_layer(40, 128), *normed_layer(128, 128), nn.Linear(128, 10))
    return Workload(model, labelled(100, 128, 40))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(5000, 32), nn.Embedding(2000, 32)
        self.score = nn.Sequential(nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, users, items):
        users, items = self.users(users), self.items(items)
        return self.score(torch.cat([users, items, users * items], 1)).squeeze(1)


def recommender():
    def loss(model, batch):
        return functional.binary_cross_entropy_with_logits(model(*batch[:2]), batch[2])

    batches = [(torch.randint(5000, (256,)), torch.randint(2000, (256,)), torch.rand(256).round()) for _ in range(100)]
    return Workload(Recommender(), batches, loss)


def burgers(model, batch):
    points = batch[0].clone().requires_grad_()
    u = model(points)
    (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    (curvature,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
    residual = slopes[:, 1] + u[:, 0] * slopes[:, 0] - 0.01 * curvature[:, 0]
    return residual.square().mean() + functional.mse_loss(model(batch[1]), batch[2])


def physics():
    hidden = [layer for width in (2, 64, 64) for layer in (nn.Linear(width, 64), nn.Tanh())]
    batches = [(torch.rand(256, 2), torch.rand(64, 2), torch.rand(64, 1)) for _ in range(40)]
    return Workload(nn.Sequential(*hidden, nn.Linear(64, 1)), batches, burgers)


class GraphNet(nn.Module):
    def __init__(self, width=64, layers=3):
        super().__init__()
        self.embed, self.head = nn.Linear(16, width), nn.Linear(width, 10)
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(layers))

    def forward(self, graph):
        x, (senders, receivers) = self.embed(graph[0]), graph[1]
        degrees = x.new_ones(len(x)).index_add(0, receivers, x.new_ones(len(receivers)))
        for layer in self.layers:
            heard = torch.zeros_like(x).index_add(0, receivers, x[senders]) / degrees[:, None]
            x = x + layer(torch.cat([x, heard], 1)).relu()
        return self.head(x)


def labelled_graph(nodes):
    edges = torch.randint(nodes, (2, int(torch.randint(3 * nodes, 5 * nodes, ()))))
    return (torch.randn(nodes, 16), edges), torch.randint(10, (nodes,))


def graphs():
    batches = [labelled_graph(nodes) for nodes in torch.randint(200, 600, (40,)).tolist()]
    return Workload(GraphNet(), batches)


def vit():
    from timm.models import VisionTransformer

    model = VisionTransformer(32, 4, num_classes=10, embed_dim=96, depth=2, num_heads=3)
    return Workload(model, labelled(5, 16, 3, 32, 32), has_images=True)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, use_cache=False, **sizes))
    return Workload(model, [{"input_ids": ids, "labels": ids} for ids in texts(6, 8, 64)], own_loss)


def autoencoder():
    def bound(model, batch):
        mean, log_variance = model[0](batch[0]).chunk(2, 1)
        decoded = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return functional.binary_cross_entropy_with_logits(decoded, batch[0], reduction="sum") + divergence

    halves = [nn.Sequential(nn.Linear(a, 256), nn.ReLU(), nn.Linear(256, b)) for a, b in [(784, 32), (16, 784)]]
    return Workload(nn.ModuleList(halves), [(torch.rand(64, 784),) for _ in range(40)], bound)


def signals():
    def block(before, gap):
        return nn.Conv1d(before, 32, 5, padding=2 * gap, dilation=gap), nn.BatchNorm1d(32), nn.GELU()

    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10)
    return Workload(nn.Sequential(*block(6, 1), *block(32, 2), *block(32, 4), *head), labelled(12, 32, 6, 128))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, 96), nn.Parameter(torch.randn(24, 96))
        self.transformer = nn.Transformer(96, 4, 2, 2, 256, batch_first=True)
        self.head = nn.Linear(96, WORDS)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(24))

    def forward(self, pair):
        source, target = self.embed(pair) + self.places
        return self.head(self.transformer(source, target, tgt_mask=self.future, tgt_is_causal=True)).flatten(0, 1)


def translator():
    return Workload(Translator(), [(pair, torch.randint(WORDS, (16 * 24,))) for pair in texts(5, 2, 16, 24)])


def convnext():
    from timm.models import ConvNeXt

    model = ConvNeXt(num_classes=10, depths=(1, 1, 2, 1), dims=(24, 48, 96, 192))
    return Workload(model, labelled(5, 16, 3, 64, 64), has_images=True)


def two_towers():
    def contrast(model, batch):
        left, right = (functional.normalize(tower(x)) for tower, x in zip(model, batch))
        scores, pairs = left @ right.T / 0.07, torch.arange(len(left))
        return functional.cross_entropy(scores, pairs) + functional.cross_entropy(scores.T, pairs)

    towers = [nn.Sequential(nn.Linear(n, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 64)) for n in (512, 300)]
    return Workload(
        nn.ModuleList(towers), [(torch.randn(128, 512), torch.randn(128, 300)) for _ in range(40)], contrast
    )


def pointnet():
    def block(before, after):
        return nn.Conv1d(before, after, 1), nn.BatchNorm1d(after), nn.ReLU()

    head = nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    return Workload(nn.Sequential(*block(3, 64), *block(64, 128), *block(128, 256), *head), labelled(8, 16, 3, 256))


ORDINARY = {
    "GPT-2": gpt2,
    "BERT": bert,
    "ResNet-18": resnet,
    "MobileNet": mobilenet,
    "U-Net": unet,
    "LSTM": lstm,
    "GRU": gru,
    "MLP": mlp,
    "Tabular": tabular,
    "Recommender": recommender,
    "Physics": physics,
    "Graphs": graphs,
    "ViT": vit,
    "Llama": llama,
    "VAE": autoencoder,
    "Conv1d": signals,
    "Translator": translator,
    "ConvNeXt": convnext,
    "TwoTowers": two_towers,
    "PointNet": pointnet,
}
