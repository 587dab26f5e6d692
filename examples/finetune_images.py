"""Fine-tune a ResNet-18 on a folder of images, and export it to ONNX.

    pip install timm pillow onnx onnxruntime onnxscript
    python examples/finetune_images.py photos/

The folder has one subfolder for each class. The ONNX model takes uint8 RGB images, (batch, 3, size, size).
"""

import argparse
from pathlib import Path

import timm
import torch
from torch import nn

import torchpipe as tp


class Classifier(nn.Module):
    """The network with its normalisation inside, so that a deployment cannot get that wrong."""

    def __init__(self, name, classes):
        super().__init__()
        self.network = timm.create_model(name, pretrained=True, num_classes=classes)
        config = timm.data.resolve_model_data_config(self.network)
        self.register_buffer("mean", 255 * torch.tensor(config["mean"]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(config["std"]).view(3, 1, 1))

    def forward(self, images):
        return self.network((images.float() - self.mean) / self.std)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="it has one subfolder for each class")
    parser.add_argument("--model", default="hf-hub:timm/resnet18.a1_in1k", help="a timm name, or local-dir:FOLDER")
    parser.add_argument("--out", default="runs", help="where each run gets a folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--size", type=int, default=224, help="images are resized to this square")
    args = parser.parse_args(argv)

    if not args.folder.is_dir():
        parser.error(f"there is no folder {args.folder}")
    images = tp.data.ImageFolder(args.folder, args.size)
    if len(images.classes) < 2 or len(images) < 5:
        parser.error(f"training needs 5 images and 2 classes, and there are {len(images)} and {len(images.classes)}")
    print(f"{len(images)} images in {len(images.classes)} classes: {', '.join(images.classes)}")

    tp.seed(0)
    model = Classifier(args.model, len(images.classes))
    train, valid = tp.data.split(images, [0.8, 0.2], seed=0)
    batch_size = min(args.batch_size, len(train))
    optimizer = torch.optim.AdamW(tp.models.decay_groups(model, 0.01), args.lr)
    run_dir = tp.RunDir.new(args.out)
    history = tp.fit(
        model,
        # A last batch of one or two images would upset batch norm.
        tp.Feed(train, batch_size, shuffle=True, drop_last=True, threads=2, batch_transform=tp.data.RandomFlip()),
        tp.Feed(valid, batch_size, threads=2),
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        scheduler=lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total),
        metrics={"accuracy": tp.Accuracy()},
        epochs=args.epochs,
        patience=3,
        run_dir=run_dir,
    )

    if tp.distributed.rank() == 0:
        folder = run_dir / "export"
        sample, labels = torch.utils.data.default_collate([images[0], images[len(images) - 1]])
        tp.export.bundle(model, sample, folder, labels=labels, classes=images.classes, formats=["onnx"])
        best, _ = history.best("valid/loss", "min")
        print(f"Validation accuracy {history['valid/accuracy'][best]:.3f}. The model is {folder / 'model.onnx'}")


if __name__ == "__main__":
    main()
