"""Eight more families of model for ``benchmarks.suite``, written as their papers have them and not for a compiler."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import WORDS, Workload, labelled, next_words, texts


class Rwkv(nn.Module):
    """One block: a decaying average over time, then a gated feed-forward layer. Both see the previous token too."""

    def __init__(self, width=96):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.shifts = nn.Parameter(torch.rand(2, width))
        self.decay = nn.Parameter(torch.linspace(-4, -0.5, width))
        self.time_in, self.time_out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.widen, self.narrow = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.gate = nn.Linear(width, width, bias=False)

    def shifted(self, x, number):
        x = self.norms[number](x)
        return torch.lerp(functional.pad(x, (0, 0, 1, -1)), x, self.shifts[number])

    def forward(self, ids):
        x = self.embed(ids)
        receptance, keys, values = self.time_in(self.shifted(x, 0)).chunk(3, -1)
        times = torch.arange(ids.shape[1], device=ids.device)[:, None]
        weights = (keys + times * self.decay.exp()).exp()
        x = x + self.time_out(receptance.sigmoid() * (weights * values).cumsum(1) / weights.cumsum(1))
        mixed = self.shifted(x, 1)
        x = x + self.gate(mixed).sigmoid() * self.narrow(self.widen(mixed).relu().square())
        return self.head(self.norms[2](x)).flatten(0, 1)


def rwkv():
    return Workload(Rwkv(), next_words(texts(10, 16, 33)))


def mixer():
    from timm.models import MlpMixer

    model = MlpMixer(num_classes=10, img_size=32, patch_size=4, num_blocks=2, embed_dim=96)
    return Workload(model, labelled(6, 16, 3, 32, 32), has_images=True)


class Denoiser(nn.Module):
    """Predicts the noise in an image, from that image and the time step, which scales and shifts its features."""

    def __init__(self, width=32, steps=1000):
        super().__init__()
        self.register_buffer("signal", (1 - torch.linspace(1e-4, 0.02, steps)).cumprod(0))
        self.register_buffer("frequencies", torch.logspace(0, -4, width // 2))
        self.time = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 2 * width))
        self.first, self.middle = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(8, width)
        self.last = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, images, steps):
        angles = steps[:, None] * self.frequencies
        scale, shift = self.time(torch.cat([angles.sin(), angles.cos()], 1))[:, :, None, None].chunk(2, 1)
        x = self.first(images)
        return self.last(x + self.middle(functional.silu(self.norm(x) * (1 + scale) + shift)))


def diffusion():
    def denoising(model, batch):
        images, noise = batch[0], torch.randn_like(batch[0])
        steps = torch.randint(len(model.signal), images.shape[:1], device=images.device)
        signal = model.signal[steps].view(-1, 1, 1, 1)
        return functional.mse_loss(model(signal.sqrt() * images + (1 - signal).sqrt() * noise, steps), noise)

    return Workload(Denoiser(), [(torch.randn(16, 3, 16, 16),) for _ in range(10)], denoising, has_images=True)


def triplets():
    def margin(model, batch):
        anchor, same, other = (functional.normalize(model(images)) for images in batch)
        return functional.triplet_margin_loss(anchor, same, other, margin=0.2)

    def block(before, after):
        return nn.Conv2d(before, after, 5), nn.PReLU(), nn.MaxPool2d(2)

    head = nn.Flatten(), nn.Linear(512, 128), nn.PReLU(), nn.Linear(128, 32)
    batches = [tuple(torch.randn(16, 1, 28, 28) for _ in range(3)) for _ in range(10)]
    return Workload(nn.Sequential(*block(1, 16), *block(16, 32), *head), batches, margin, has_images=True)


class Listener(nn.Module):
    """Gated convolutions over a spectrogram. Every other frame gets log-probabilities of 28 letters and a blank."""

    def __init__(self, width=64):
        super().__init__()
        self.first = nn.Conv1d(40, 2 * width, 7, stride=2, padding=3)
        self.layers = nn.ModuleList(nn.Conv1d(width, 2 * width, 5, padding=2) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 29)

    def forward(self, spectrogram):
        x = functional.glu(self.first(spectrogram.log1p()), 1)
        for layer in self.layers:
            x = x + functional.dropout(functional.glu(layer(x), 1), 0.1, self.training)
        return self.head(self.norm(x.permute(2, 0, 1))).log_softmax(-1)


def speech():
    def ctc(model, batch):
        spectrogram, letters, frames, lengths = batch
        return functional.ctc_loss(model(spectrogram), letters, frames // 2, lengths)

    def utterances():
        frames, lengths = torch.randint(96, 129, (8,)), torch.randint(8, 17, (8,))
        return torch.rand(8, 40, 128), torch.randint(1, 29, (8, 16)), frames, lengths

    return Workload(Listener(), [utterances() for _ in range(16)], ctc)


class Experts(nn.Module):
    """A Switch layer: each token goes to one expert, unless that one is full. It gives logits and a balancing loss."""

    def __init__(self, width=64, experts=8):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(WORDS, width), nn.LayerNorm(width), nn.Linear(width, WORDS)
        self.router = nn.Linear(width, experts, bias=False)
        self.widen = nn.Parameter(torch.randn(experts, width, 4 * width) / width**0.5)
        self.narrow = nn.Parameter(torch.randn(experts, 4 * width, width) / (4 * width) ** 0.5)

    def forward(self, ids):
        x, experts = self.embed(ids), len(self.widen)
        tokens, capacity = self.norm(x), 2 * ids.shape[1] // experts
        chances = self.router(tokens).softmax(-1)
        gates, choices = chances.max(-1)
        chosen = functional.one_hot(choices, experts)
        places = (chosen.cumsum(1) * chosen)[..., None]
        dispatch = (places == torch.arange(1, capacity + 1, device=ids.device)).to(x.dtype)
        hidden = torch.einsum("ebcd,edh->ebch", torch.einsum("btec,btd->ebcd", dispatch, tokens), self.widen)
        answers = torch.einsum("ebch,ehd->ebcd", functional.gelu(hidden), self.narrow)
        x = x + gates[..., None] * torch.einsum("btec,ebcd->btd", dispatch, answers)
        balance = experts * (chosen.to(x.dtype).mean((0, 1)) * chances.mean((0, 1))).sum()
        return self.head(x).flatten(0, 1), balance


def experts():
    def balanced(model, batch):
        logits, balance = model(batch[0])
        return functional.cross_entropy(logits, batch[1]) + 0.01 * balance

    return Workload(Experts(), next_words(texts(10, 16, 33)), balanced)


def video():
    def block(before, after):
        return nn.Conv3d(before, after, 3, padding=1), nn.BatchNorm3d(after), nn.ReLU(), nn.MaxPool3d(2)

    model = nn.Sequential(*block(3, 16), *block(16, 32), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, 10))
    return Workload(model, labelled(8, 8, 3, 8, 16, 16), has_images=True)


class RadianceField(nn.Module):
    """Renders each ray's colour, from the densities and colours at jittered points along it."""

    def __init__(self, width=64, points=32):
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(6))
        self.register_buffer("depths", torch.linspace(2, 6, points))
        self.body = nn.Sequential(nn.Linear(36, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(width + 36, width), nn.ReLU(), nn.Linear(width, 4))

    def forward(self, origins, directions):
        gap = 4 / len(self.depths)
        depths = self.depths + gap * torch.rand(len(origins), len(self.depths), device=origins.device)
        points = origins[:, None] + depths[..., None] * directions[:, None]
        angles = (points[..., None] * self.frequencies).flatten(2)
        encoded = torch.cat([angles.sin(), angles.cos()], -1)
        colours, densities = self.head(torch.cat([self.body(encoded), encoded], -1)).split([3, 1], -1)
        thickness = functional.softplus(densities) * gap
        reaching = (thickness - thickness.cumsum(1)).exp()
        return (reaching * (1 - (-thickness).exp()) * colours.sigmoid()).sum(1)


def field():
    def rendering(model, batch):
        return functional.mse_loss(model(*batch[:2]), batch[2])

    rays = [(torch.randn(128, 3), functional.normalize(torch.randn(128, 3)), torch.rand(128, 3)) for _ in range(16)]
    return Workload(RadianceField(), rays, rendering)


OPEN_TO_TUNING = {"RWKV": rwkv, "Diffusion": diffusion, "Speech": speech, "Video": video}
# No rule in torchpipe was chosen by looking at these. Whoever tunes on one replaces it.
KEPT_ASIDE = {"Mixer": mixer, "Triplets": triplets, "Experts": experts, "NeRF": field}
