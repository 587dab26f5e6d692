"""Each decomposition of the CPU plug-in against the operator that it replaces."""

from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

from torchpipe.compile import cpu
from torchpipe.compile.cpu import convolution_kernels, dropout, matmul, norms
from torchpipe.compile.torch_private import inductor


def operators_after_lowering(function, *inputs, for_inputs=slice(None)):
    """Check that the result, its strides and the gradients stay the same. Returns the lowered graph's code."""

    def joint(*given):
        given = [tensor.detach() for tensor in given]
        leaves = [tensor.requires_grad_() for tensor in given[for_inputs]]
        result = function(*given)
        return result.detach(), *torch.autograd.grad(result.sin().sum(), leaves)

    lowered = inductor.lower(joint, inputs, cpu.plugin().make_decompositions())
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
@pytest.mark.parametrize(
    ("side", "window", "settings"),
    [(3, 3, {"padding": 1}), (7, 3, {"stride": 2, "padding": (1, 0)}), (6, 2, {"dilation": (2, 3)}), (9, 1, {})],
)
def test_a_convolution_of_few_pixels_or_by_one(side, window, settings, layout):
    x = torch.randn(2, 8, side, side).to(memory_format=layout)
    inputs = x, torch.randn(5, 8, window, window) / 4, torch.randn(5)
    assert "aten.convolution" not in operators_after_lowering(lambda *t: functional.conv2d(*t, **settings), *inputs)


@pytest.mark.parametrize("settings", [{"padding": 1}, {"stride": 2, "dilation": (1, 2)}])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_depthwise_convolution(threads, settings, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    inputs = torch.randn(2, 19, 7, 8), torch.randn(19, 1, 3, 2), torch.randn(19)
    code = operators_after_lowering(lambda *t: functional.conv2d(*t, groups=19, **settings), *inputs)
    assert "aten.convolution" not in code


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [0, 2])
def test_group_norm(affine, layout):
    inputs = (torch.randn(2, 6, 4, 5) + 3).to(memory_format=layout), *torch.randn(affine, 6)
    assert "group_norm" not in operators_after_lowering(lambda x, *t: functional.group_norm(x, 2, *t), *inputs)


@pytest.mark.parametrize("max_cached", [1, 999])
@pytest.mark.parametrize("affine", [0, 2])
def test_batch_norm_and_its_running_statistics(affine, max_cached, monkeypatch):
    def normalise(x, *parameters):
        running = torch.arange(6.0), torch.arange(6.0) + 1
        first, second = (functional.batch_norm(each, *running, *parameters, training=True) for each in (x, x.cos()))
        return first + second + (running[0] * running[1])[:, None, None]

    monkeypatch.setattr(norms, "MAX_CACHED", max_cached)
    assert "batch_norm" not in operators_after_lowering(normalise, torch.randn(2, 6, 4, 5) + 3, *torch.randn(affine, 6))


def test_tanh_is_exact_to_rounding_at_every_size():
    x = torch.cat([torch.logspace(-30, 30, 999), torch.linspace(0, 3, 9999), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([x, -x])
    lowered = inductor.lower(torch.tanh, [x], cpu.plugin().make_decompositions())
    assert "tanh" not in lowered.code
    torch.testing.assert_close(lowered(x).double(), x.double().tanh(), atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_masks_and_the_draws_after_them_are_torchs_own(has_kernel, monkeypatch):
    def draws(draw):
        torch.manual_seed(3)
        cases = [(1, 0.5), (311, 0.9), (312, 0.0), (0, 0.5), (313, 1.0), (5000, 0.1)]
        return [(draw(count, p).float(), torch.rand(1), torch.randn(1)) for count, p in cases]

    if not has_kernel:
        monkeypatch.setattr(dropout, "_kernel", lambda: None)
    expected = draws(lambda count, p: torch.empty(count).bernoulli_(p))
    torch.testing.assert_close(
        draws(lambda n, p: dropout.bernoulli([n], [1], p, [torch.empty(0)])), expected, atol=0, rtol=0
    )


def test_a_convolution_without_a_cpp_compiler(monkeypatch):
    monkeypatch.setattr(convolution_kernels, "kernel", lambda: None)
    assert "torchpipe" not in operators_after_lowering(functional.conv2d, *torch.randn(2, 4, 2, 3, 3))


def test_other_convolutions_stay():
    code = operators_after_lowering(functional.conv2d, torch.randn(2, 3, 7, 7), torch.randn(4, 3, 3, 3))
    assert "aten.convolution.default" in code


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((2, 3), 1, 0, 2, True)])
def test_max_pooling_with_ties(settings, layout):
    x = torch.randn(2, 3, 9, 8).round().to(memory_format=layout)
    assert "torchpipe.max_pool2d_backward" in operators_after_lowering(lambda x: functional.max_pool2d(x, *settings), x)


@pytest.mark.parametrize("settings", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": "rows"}])
def test_attention_over_few_tokens(settings):
    def attend(*inputs):
        mask = {"attn_mask": torch.arange(7) < torch.arange(5)[:, None]} if "attn_mask" in settings else {}
        return functional.scaled_dot_product_attention(*inputs, **{**settings, **mask})

    inputs = [torch.randn(2, length, 3, 8).transpose(1, 2) for length in (5, 7, 7)]
    assert "flash_attention" not in operators_after_lowering(attend, *inputs)


@pytest.fixture
def our_matmul(monkeypatch):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(matmul, "beats_blas", lambda: True)
    monkeypatch.setattr(matmul, "MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "MIN_SIDE", 1)


def spaced(layout, *shape):
    """Whole numbers, whose sums are exact, with NaN all around them in memory."""
    *leading, rows, columns = shape
    if layout == "columns":
        return spaced("rows", *leading, columns, rows).mT
    step = 2 if layout == "neither" else 1
    inner = torch.full((*leading, rows + 2, step * columns + 3), torch.nan)[..., 1:-1, 1:-2:step]
    inner.copy_(torch.randint(-4, 5, shape))
    return inner[..., :1].expand(shape) if layout == "expanded" else inner


LAYOUTS = st.sampled_from(["rows", "columns", "neither", "expanded"])
LENGTHS = st.integers(0, 70) | st.sampled_from([128, 256, 257, 530, 1100])


@hypothesis.settings(
    max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(
    LENGTHS, LENGTHS, LENGTHS, LAYOUTS, LAYOUTS, st.sampled_from([(), (3,), (2, 2)]), st.booleans(), st.integers(1, 5)
)
def test_our_matmul_in_any_shape_and_layout(our_matmul, rows, depth, columns, one, other, leading, has_bias, threads):
    hypothesis.assume(rows * depth * columns < 10**8)
    left, right = spaced(one, *leading, rows, depth), spaced(other, *leading, depth, columns)
    bias = spaced("neither", 1, columns)[0] if has_bias else None
    with mock.patch.object(torch, "get_num_threads", lambda: threads):
        result = matmul.matmul_op(left, right, bias)
    assert torch.equal(result, left @ right + (bias if has_bias else 0))


def test_threads_change_no_bit_of_our_matmul(our_matmul, monkeypatch):
    left, right = torch.randn(77, 600), torch.randn(600, 150)
    alone = matmul.matmul_op(left, right, None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(matmul.matmul_op(left, right, None), alone)


def test_layers_use_our_matmul(our_matmul):
    def layer(x, weight, bias):
        hidden = functional.linear(x, weight, bias)
        return hidden @ hidden.mT / 40

    assert "mm.default" not in operators_after_lowering(
        layer, torch.randn(3, 9, 5), torch.randn(20, 5), torch.randn(20)
    )


@pytest.mark.parametrize("mask", [None, "causal", "rows", "added"])
@pytest.mark.parametrize(("queries", "is_rewritten"), [(70, True), (300, False)])
def test_attention_through_our_matmul(our_matmul, queries, is_rewritten, mask):
    masks = {"rows": torch.arange(65) < torch.arange(queries)[:, None], "added": torch.randn(2, 1, 1, 65)}

    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, masks.get(mask), is_causal=mask == "causal")

    inputs = [torch.randn(2, length, 3, 8).transpose(1, 2) for length in (queries, 65, 65)]
    assert ("flash_attention" not in operators_after_lowering(attend, *inputs)) == is_rewritten


@pytest.mark.parametrize("settings", [{}, {"stride": 2, "padding": 3}, {"dilation": 3, "groups": 16}])
@pytest.mark.parametrize("window", [1, 5])
def test_a_1d_input_is_convolved_and_normalised_as_an_image(window, settings):
    def block(x, weight, bias, scale):
        x = functional.conv1d(x, weight, bias, **settings)
        return functional.batch_norm(x, None, None, scale, training=True) + functional.group_norm(x, 4, scale)

    weight = torch.randn(16, 16 // settings.get("groups", 1), window)
    code = operators_after_lowering(block, torch.randn(3, 16, 40), weight, *torch.randn(2, 16))
    assert "_norm" not in code
    assert ("aten.convolution" in code) == (window == 5 and "groups" not in settings)


@pytest.mark.parametrize("layer", ["convolution", "batch_norm", "group_norm"])
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (0, 3, 1, 2), (0, 1, 3, 2), (1, 0, 2, 3), (3, 2, 1, 0)])
def test_an_input_in_any_order_gives_the_eager_layout(order, layer):
    def apply(x, weight):
        x = x.permute(order)
        if layer == "convolution":
            return (functional.conv1d if x.ndim == 3 else functional.conv2d)(x, weight)
        return (
            functional.group_norm(x, 2)
            if layer == "group_norm"
            else functional.batch_norm(x, None, None, training=True)
        )

    inputs = torch.randn([8] * len(order)), torch.randn(4, 8, *[3] * (len(order) - 2))
    operators_after_lowering(apply, *inputs, for_inputs=slice(1))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("for_inputs", [slice(None), slice(1, 2)])
@pytest.mark.parametrize("settings", [{"padding": 1}, {"stride": (1, 2, 1), "dilation": (1, 1, 2), "bias": None}])
def test_volumes_are_convolved_normalised_and_pooled_channels_last(settings, for_inputs, layout):
    def block(x, weight, bias):
        x = functional.conv3d(x, weight, **{"bias": bias, **settings})
        x = functional.batch_norm(x, None, None, bias, training=True) + functional.group_norm(x, 2)
        return functional.max_pool3d(x, 2) + x[:, :, :1, :1, :1]

    inputs = torch.randn(2, 3, 5, 8, 9).to(memory_format=layout), torch.randn(4, 3, 2, 3, 3), torch.randn(4)
    code = operators_after_lowering(block, *inputs, for_inputs=for_inputs)
    assert not any(name in code for name in ("aten.convolution", "_norm", "with_indices"))


def test_a_convolution_of_padding_alone_keeps_its_layout():
    inputs = torch.randn(3, 64, 6, 1), torch.randn(68, 16, 1, 1)
    code = operators_after_lowering(lambda *t: functional.conv2d(*t, stride=2, padding=(0, 1), groups=4), *inputs)
    assert "permute" not in code
