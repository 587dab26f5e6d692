"""A vision transformer made of torch's own encoder layers."""

import torch
from torch import Tensor, nn

from torchpipe.utils.errors import whole_number


class VisionTransformer(nn.Module):
    """Classify ``(batch, channels, height, width)`` images: patches, a class token, pre-norm layers, a linear head.

    It always uses LayerNorm and GELU, and ignores :func:`defaults`.

    Args:
        image_size: The side of a square image, or ``(height, width)``. Each side is a multiple of ``patch_size``.
        patch_size: The side of a square patch.
        classes: The number of logits. With 0 the output is the class token's features.
        channels: The number of input channels.
        width: The embedding dimension, a multiple of ``heads``.
        depth: The number of encoder layers.
        heads: The number of attention heads.
        mlp_ratio: The hidden size of each layer's MLP, as a multiple of ``width``.
        dropout: The dropout probability, on the embeddings and inside each layer.
    """

    def __init__(
        self,
        image_size: int | tuple[int, int],
        patch_size: int,
        classes: int,
        *,
        channels: int = 3,
        width: int = 192,
        depth: int = 6,
        heads: int = 3,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        rows, columns = (image_size, image_size) if isinstance(image_size, int) else image_size
        if rows % whole_number("patch_size", patch_size) or columns % patch_size:
            raise ValueError(f"image_size={image_size} must be a multiple of patch_size={patch_size}.")
        if width % whole_number("heads", heads):
            raise ValueError(f"width={width} must be a multiple of heads={heads}.")
        self.image_size = (rows, columns)
        self.patches = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        tokens = 1 + (rows // patch_size) * (columns // patch_size)
        self.positions = nn.Parameter(0.02 * torch.randn(1, tokens, width))
        self.dropout = nn.Dropout(dropout)
        # nn.TransformerEncoder would start every layer from copies of the same weights.
        self.layers, hidden = nn.Sequential(), int(width * mlp_ratio)
        for _ in range(whole_number("depth", depth)):
            layer = nn.TransformerEncoderLayer(width, heads, hidden, dropout, "gelu", batch_first=True, norm_first=True)
            self.layers.append(layer)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes) if whole_number("classes", classes, 0) else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        if (images.shape[-2], images.shape[-1]) != self.image_size:
            raise ValueError(
                f"This model was built with image_size={self.image_size}, and got images of shape {images.shape}."
            )
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        out: Tensor = self.head(self.norm(self.layers(self.dropout(x))[:, 0]))
        return out
