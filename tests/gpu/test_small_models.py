"""Convolutions, an encoder and a ViT are recorded without a warning, and follow their eager runs."""

import pytest
import torch
from torch import nn

from tests.gpu.helpers import assert_recorded_and_as_eager

pytestmark = pytest.mark.cuda


def labelled(*shape):
    return [(torch.randn(8, *shape), torch.randint(3, (8,))) for _ in range(10)]


def convolutions():
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 1)
    net = nn.Sequential(*stem, nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    return net.to(memory_format=torch.channels_last), labelled(3, 12, 12), nn.CrossEntropyLoss()


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.1, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(8 * 64, 3)), labelled(8, 64), nn.CrossEntropyLoss()


def vit():
    models = pytest.importorskip("timm.models")
    net = models.VisionTransformer(16, 4, num_classes=3, embed_dim=64, depth=2, num_heads=2, drop_path_rate=0.1)
    return net, labelled(3, 16, 16), nn.CrossEntropyLoss()


@pytest.mark.parametrize(
    "build, precision",
    [
        (convolutions, "bf16"),
        (convolutions, "fp16"),
        (encoder, None),
        (encoder, "bf16"),
        (encoder, "fp16"),
        (vit, "bf16"),
    ],
)
def test_it_is_recorded_and_follows_the_eager_run(build, precision, monkeypatch):
    assert_recorded_and_as_eager(build, precision, monkeypatch)
