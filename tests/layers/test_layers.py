import copy
import pickle
import threading

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models import resnet

from torchpipe import layers, models


@pytest.mark.parametrize(
    ("kind", "convolve", "shape"),
    [
        (layers.Conv1d, F.conv1d, (4, 2, 7)),
        (layers.Conv2d, F.conv2d, (4, 2, 7, 5)),
        (layers.Conv3d, F.conv3d, (4, 2, 3, 7, 5)),
    ],
)
def test_a_convolution_keeps_the_size_then_normalises_then_activates(kind, convolve, shape):
    block, x = kind(2, 3), torch.randn(shape)
    expected = F.batch_norm(convolve(x, block.layer.weight, padding=1), None, None, training=True).relu()
    torch.testing.assert_close(block(x), expected)
    assert block.layer.bias is None
    assert kind(2, 3, norm=False).layer.bias is not None


@pytest.mark.parametrize("shape", [(6, 2), (4, 3, 2)])
def test_linear_normalises_the_last_dimension(shape):
    block, x = layers.Linear(2, 3, activation=None), torch.randn(shape)
    raw = x @ block.layer.weight.T
    rows = raw.reshape(-1, 3)
    torch.testing.assert_close(block(x), (raw - rows.mean(0)) / (rows.var(0, correction=0) + 1e-5).sqrt())


@given(kernel=st.integers(1, 5), stride=st.integers(1, 4), dilation=st.integers(1, 3))
def test_deconv_multiplies_the_size_by_its_stride(kernel, stride, dilation):
    extra = stride == 1 and dilation * (kernel - 1) % 2
    out = layers.Deconv2d(1, 2, kernel, stride, dilation=dilation)(torch.randn(2, 1, 5, 6))
    assert out.shape == (2, 2, 5 * stride + extra, 6 * stride + extra)


def test_torchs_own_options_reach_the_layer():
    block = layers.Conv2d(4, 4, (3, 5), padding=0, groups=2, bias=True, dtype=torch.float64, activation=nn.PReLU)
    assert block(torch.randn(2, 4, 8, 8, dtype=torch.float64)).shape == (2, 4, 6, 4)
    assert (block.layer.groups, len(block.layer.bias)) == (2, 4)


def test_defaults_nest_and_a_blocks_own_options_win():
    with layers.defaults(activation=nn.LeakyReLU, activation_args={"negative_slope": 0.3}, momentum=0.01):
        outer = layers.Conv2d(1, 1)
        with layers.defaults(activation=nn.GELU, norm=False):
            inner, own = layers.Linear(1, 1), layers.Linear(1, 1, norm=True, activation=None)
        block = layers.Bottleneck(4, 8)
    after = layers.Conv2d(1, 1)
    assert (outer.activation.negative_slope, outer.norm.momentum) == (0.3, 0.01)
    assert (type(inner.activation), type(inner.norm)) == (nn.GELU, nn.Identity)
    assert (type(own.activation), own.norm.momentum) == (nn.Identity, 0.01)
    assert [norm.momentum for norm in models.find_layers(block, kind=nn.BatchNorm2d).values()] == [0.01] * 4
    assert block.activation.negative_slope == 0.3
    assert (type(after.activation), after.norm.momentum) == (nn.ReLU, 0.1)


def test_defaults_end_with_an_error_and_stay_in_their_thread():
    built = []
    with pytest.raises(KeyError), layers.defaults(norm=False):
        thread = threading.Thread(target=lambda: built.append(layers.Linear(1, 1)))
        thread.start()
        thread.join()
        raise KeyError
    assert [type(block.norm) for block in [*built, layers.Linear(1, 1)]] == [nn.BatchNorm1d] * 2


def test_each_block_gets_its_own_copy_of_an_activation():
    with layers.defaults(activation=nn.PReLU()):
        assert layers.Linear(1, 1).activation.weight is not layers.Linear(1, 1).activation.weight


@pytest.mark.parametrize("twin", [lambda block: block, copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_frozen_norm_keeps_its_statistics_until_it_is_unfrozen(twin):
    with layers.defaults(frozen=True):
        block = twin(layers.Conv2d(1, 2)).eval().train()
    block(torch.randn(4, 1, 5, 5)).sum().backward()
    assert not block.norm.running_mean.any() and block.norm.weight.grad is None
    assert block.layer.weight.grad.any()
    models.unfreeze(block)
    block(torch.randn(4, 1, 5, 5))
    assert block.norm.running_mean.any() and block.norm.weight.requires_grad


def take_weights(ours, theirs):
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))


@pytest.mark.parametrize(
    ("ours", "theirs"), [(layers.Residual, resnet.BasicBlock), (layers.Bottleneck, resnet.Bottleneck)]
)
@pytest.mark.parametrize(("inputs", "stride"), [(8, 1), (4, 1), (8, 2)])
def test_residual_blocks_equal_torchvisions(ours, theirs, inputs, stride):
    shortcut = nn.Sequential(resnet.conv1x1(inputs, 8, stride), nn.BatchNorm2d(8))
    oracle = theirs(inputs, 8 // theirs.expansion, stride, None if (inputs, stride) == (8, 1) else shortcut)
    block, x = ours(inputs, 8, stride=stride), torch.randn(3, inputs, 7, 7)
    take_weights(block, oracle)
    assert torch.equal(block(x), oracle(x))


def test_the_vision_transformer_equals_timms():
    ours = layers.VisionTransformer((8, 12), 4, 5, width=12, depth=2, heads=3)
    assert not torch.equal(ours.layers[0].linear1.weight, ours.layers[1].linear1.weight)
    theirs = timm.models.VisionTransformer(
        (8, 12), 4, num_classes=5, embed_dim=12, depth=2, num_heads=3, norm_layer=nn.LayerNorm
    )
    renames = {
        "class_token": "cls_token",
        "positions": "pos_embed",
        "patches": "patch_embed.proj",
        "layers": "blocks",
        "self_attn.in_proj_": "attn.qkv.",
        "self_attn.out_proj": "attn.proj",
        "linear": "mlp.fc",
    }
    weights = {}
    for key, value in ours.state_dict().items():
        for old, new in renames.items():
            key = key.replace(old, new)
        weights[key] = value
    theirs.load_state_dict(weights)
    x = torch.randn(3, 3, 8, 12)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.defaults(batch_norm=False).__enter__(), "no option 'batch_norm'.*norm"),
        (lambda: layers.Conv2d(1, 1, norm=nn.GroupNorm), "True or False"),
        (lambda: layers.Conv2d(1, 1, activation=F.relu), "nn.GELU"),
        (lambda: layers.Conv2d(1, 1, activation=nn.ELU(), activation_args={"alpha": 2}), "class"),
        (lambda: layers.Residual(2, kernel_size=2), "odd"),
        (lambda: layers.VisionTransformer(10, 4, 2), "multiple of patch_size"),
        (lambda: layers.VisionTransformer(8, 4, 2, width=10), "multiple of heads"),
        (lambda: layers.VisionTransformer((4, 8), 4, 2, depth=1)(torch.zeros(1, 3, 8, 4)), "image_size"),
    ],
)
def test_mistakes_name_the_repair(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
