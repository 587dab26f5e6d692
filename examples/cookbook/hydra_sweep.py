"""Hydra. It needs `pip install hydra-core`.

    python hydra_sweep.py --multirun width=16,64 optimizer.lr=0.02 hydra.sweep.dir=runs/sweep

`hparams=` takes Hydra's config as it is, with interpolations resolved, and Hydra's output folder serves as the run
folder. The default folder has the time in its name. With a fixed `hydra.run.dir` or `hydra.sweep.dir`, as here, the
same command resumes each job.
"""

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from torch import nn

import torchpipe as tp


@hydra.main(config_path=".", config_name="hydra_sweep", version_base=None)
def main(config):
    tp.seed(0)
    x = torch.randn(512, 8)
    net = nn.Sequential(nn.Linear(8, config.width), nn.ReLU(), nn.Linear(config.width, 3))
    history = tp.fit(
        net, (x, x[:, :3].argmax(1)), criterion=nn.CrossEntropyLoss(), epochs=config.epochs, hparams=config,
        optimizer=hydra.utils.instantiate(config.optimizer, net.parameters()),
        run_dir=tp.RunDir(HydraConfig.get().runtime.output_dir, resume=True),
    )
    return history["train/loss"][-1]  # what a sweeper minimises


if __name__ == "__main__":
    main()
