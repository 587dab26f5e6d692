"""Train a classifier with the settings of a YAML file. Each setting is also an option, such as --lr."""

import argparse
from pathlib import Path

import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn

import torchpipe as tp

SETTINGS = {"out": Path, "seed": int, "width": int, "epochs": int, "batch_size": int, "lr": float}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a YAML file")
    for name, kind in SETTINGS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind)
    path = parser.parse_args().config
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        parser.error(str(error))
    if not isinstance(settings, dict) or settings.keys() != SETTINGS.keys():
        parser.error(f"{path} must have exactly these keys: {', '.join(SETTINGS)}")
    if empty := [name for name, value in settings.items() if value is None]:
        parser.error(f"{path} gives no value for {', '.join(empty)}")
    # argparse converts defaults that are strings. YAML itself would leave 1e-3 a string.
    parser.set_defaults(**{name: str(value) for name, value in settings.items()})
    return parser.parse_args()


def main(args):
    tp.seed(args.seed)
    digits = load_digits()  # Alpaydin and Kaynak, 1998
    x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    train, valid = tp.data.split((x, y), [0.8, 0.2])
    net = nn.Sequential(nn.Linear(64, args.width), nn.ReLU(), nn.Linear(args.width, 10))

    history = tp.fit(
        net, train, valid, optimizer=torch.optim.AdamW(net.parameters(), args.lr), criterion=nn.CrossEntropyLoss(),
        metrics={"accuracy": tp.Accuracy()}, epochs=args.epochs, batch_size=args.batch_size,
        save=args.out / "best.pt", run_dir=tp.RunDir(args.out, resume=True), hparams=args,
    )
    print(f"Accuracy {history.last('valid/accuracy'):.3f}")


if __name__ == "__main__":
    main(parse())
