"""Segmentation, with IoU. It needs `pip install torchmetrics`.

The IoU is that of the whole epoch, not a mean over batches. The loss is weighted by the pixels that count, and
Accuracy leaves out the label that the criterion ignores. A mapping that a metric returns is logged key by key.

The digits come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torchmetrics import ClasswiseWrapper, JaccardIndex

import torchpipe as tp

tp.seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)

UNSURE = 255
masks = (x[:, 0] > 0.5).long().masked_fill((x[:, 0] > 0.2) & (x[:, 0] <= 0.5), UNSURE)  # paper, ink, or unsure
noisy = x + 0.3 * torch.randn_like(x)

net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1))
classes = {"task": "multiclass", "num_classes": 2, "ignore_index": UNSURE}
metrics = {
    "accuracy": tp.Accuracy(),
    "iou": JaccardIndex(**classes),
    "classes": ClasswiseWrapper(JaccardIndex(**classes, average=None), ["paper", "ink"], prefix="iou_"),
}

history = tp.fit(
    net, (noisy[:1500], masks[:1500]), (noisy[1500:], masks[1500:]), batch_size=64, epochs=3,
    optimizer=torch.optim.Adam(net.parameters(), 0.01), criterion=nn.CrossEntropyLoss(ignore_index=UNSURE),
    valid_metrics=metrics, monitor="iou", restore=True,
)
