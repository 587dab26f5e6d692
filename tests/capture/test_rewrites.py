"""Each rewrite against the operator that it replaces."""

import pytest
import torch
from torch.nn import functional

from torchpipe.capture import rewrites, torch_internals


def operators_after_lowering(function, *inputs, for_inputs=slice(None)):
    """Check that the result, its strides and the gradients stay the same. Returns the lowered graph's code."""

    def joint(*given):
        given = [tensor.detach() for tensor in given]
        leaves = [tensor.requires_grad_() for tensor in given[for_inputs]]
        result = function(*given)
        return result.detach(), *torch.autograd.grad(result.sin().sum(), leaves)

    lowered = torch_internals.lower(joint, inputs, rewrites.rewrites())
    results, expected = lowered(*inputs), joint(*inputs)
    torch.testing.assert_close(results, expected, atol=2e-4, rtol=1e-4)
    assert results[0].stride() == expected[0].stride()
    return lowered.code


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "settings", [{}, {"padding": (1, 2), "stride": 2}, {"dilation": (2, 1), "stride": (1, 3), "bias": None}]
)
@pytest.mark.parametrize("channels", [1, 2])
def test_a_convolution_with_few_input_channels(channels, settings, layout):
    def convolve(x, weight, bias):
        return functional.conv2d(x, weight, **{"bias": bias, **settings}) + bias[0]

    x = torch.randn(2, channels, 9, 8).to(memory_format=layout)
    code = operators_after_lowering(
        convolve, x, torch.randn(12, channels, 3, 2), torch.randn(12), for_inputs=slice(1, 3)
    )
    assert "aten.convolution" not in code


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("convolve", [functional.conv2d, functional.conv_transpose2d])
@pytest.mark.parametrize("for_inputs", [slice(None), slice(0, 1), slice(1, 3)])
def test_a_convolution_with_more_weights_than_inputs(for_inputs, convolve, layout):
    inputs = torch.randn(2, 8, 3, 3).to(memory_format=layout), torch.randn(8, 8, 3, 3), torch.randn(8)
    assert "aten.convolution" not in operators_after_lowering(convolve, *inputs, for_inputs=for_inputs)


def test_other_convolutions_stay():
    code = operators_after_lowering(functional.conv2d, torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3))
    assert "aten.convolution.default" in code


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((2, 3), 1, 0, 2, True)])
def test_max_pooling_with_ties(settings, layout):
    x = torch.randn(2, 3, 9, 8).round().to(memory_format=layout)
    assert "torchpipe.max_unpool" in operators_after_lowering(lambda x: functional.max_pool2d(x, *settings), x)


@pytest.mark.parametrize("settings", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": "rows"}])
def test_attention_over_few_tokens(settings):
    def attend(*inputs):
        mask = {"attn_mask": torch.arange(7) < torch.arange(5)[:, None]} if "attn_mask" in settings else {}
        return functional.scaled_dot_product_attention(*inputs, **{**settings, **mask})

    inputs = [torch.randn(2, length, 3, 8).transpose(1, 2) for length in (5, 7, 7)]
    assert ("flash_attention" in operators_after_lowering(attend, *inputs)) == ("attn_mask" in settings)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(40, 3, 5), (3, 40, 5), (5, 3, 40), (1, 7, 1)])
@pytest.mark.parametrize("step", [1, 2])
def test_matrix_products_through_onednn(shape, step, monkeypatch):
    monkeypatch.setattr(rewrites, "_blas_is_slow", lambda: True)
    monkeypatch.setattr(rewrites, "LEAST_PRODUCT", 1)
    rows, inner, columns = shape

    def layer(x, weight, bias):
        return functional.linear(x[:, ::step], weight[:, ::step], bias) + x[:, :1] @ bias[:1].expand(1, columns)

    inputs = torch.randn(rows, inner * step), torch.randn(columns, inner * step), torch.randn(columns)
    assert "mm.default" not in operators_after_lowering(layer, *inputs)
