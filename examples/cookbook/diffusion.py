"""Diffusion, with an EMA and samples. It needs `pip install diffusers`.

The EMA follows each update, and the samples come from its copy. They go to the run folder's TensorBoard as a grid.
Good digits take far more updates than these.

The digits come with scikit-learn.
"""

import torch
import torch.nn.functional as F
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from sklearn.datasets import load_digits

import torchpipe as tp

tp.seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)

unet = UNet2DModel(
    sample_size=8, in_channels=1, out_channels=1, block_out_channels=(16,), layers_per_block=1, norm_num_groups=4,
    down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), add_attention=False,
)
noising = DDIMScheduler(num_train_timesteps=100, beta_schedule="squaredcos_cap_v2")
opt = torch.optim.AdamW(unet.parameters(), 0.005)
ema = tp.EMA(unet, lambda updates: min(0.999, (1 + updates) / (10 + updates)))


def denoising_loss(unet, images):
    noise, times = torch.randn_like(images), torch.randint(100, (len(images),), device=images.device)
    return F.mse_loss(unet(noising.add_noise(images, noise, times), times).sample, noise)


def sample(_):
    pipeline = DDIMPipeline(ema.module, noising)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(9, torch.Generator().manual_seed(0), num_inference_steps=10, output_type="np").images


learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt) ** ema
chain = tp.Step(forward=denoising_loss) ** learn ** tp.Mean() ** tp.Log("loss")
train = tp.Epoch(chain, unet, tp.Feed(2 * x - 1, 32, shuffle=True), batches=10)
show = tp.Every(2, tp.Evaluating(sample) ** tp.Log("samples", kind="image"), last=True)

history = tp.Loop(train, show, updates=50, run_dir=tp.RunDir("runs/diffusion", resume=True)).run()
