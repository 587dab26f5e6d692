import argparse
import sys
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torchpipe import models
from torchpipe.utils.errors import CheckpointError


def named(**children):
    return nn.Sequential(OrderedDict(children))


def network(classes=3):
    return named(body=named(linear=nn.Linear(2, 4), norm=nn.BatchNorm1d(4)), head=nn.Linear(4, classes))


def values(module):
    return [tensor.tolist() for tensor in module.state_dict().values()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.mark.parametrize(
    ("name", "read"), [("a/é w.pt", torch.load), ("w.safetensors", safetensors.torch.load_file), ("w", torch.load)]
)
def test_saved_weights_are_a_plain_state_dict(tmp_path, name, read):
    source, plain, wrapped = network(), network(), nn.DataParallel(network())
    file = models.save_weights(nn.DataParallel(source), tmp_path / name)
    plain.load_state_dict(read(file))
    assert len(models.load_weights(wrapped, file).loaded) == len(source.state_dict())
    assert values(plain) == values(wrapped) == values(source)


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_weights_are_found_inside_a_checkpoint(path, key):
    source, target = network(), network()
    torch.save({"epoch": 3, key: source.state_dict(), "optimizer": {"state": {}}}, path)
    models.load_weights(target, path)
    assert values(target) == values(source)


WRAPPERS = st.lists(
    st.sampled_from([nn.DataParallel, lambda layer: torch.compile(layer, backend="eager")]), unique=True
)


@given(saved=st.tuples(*[WRAPPERS] * 3), loaded=st.tuples(*[WRAPPERS] * 3))
def test_wrappers_at_any_depth_go_and_real_children_called_module_stay(tmp_path_factory, saved, loaded):
    def build(wrappers):
        def wrap(level, layer):
            for wrapper in wrappers[level]:
                layer = wrapper(layer)
            return layer

        only_child = wrap(1, named(module=wrap(0, nn.Linear(2, 2))))
        root = named(module=nn.Linear(2, 2), inner=only_child)
        root.weight = nn.Parameter(torch.randn(2, 2))  # under DataParallel its key is the child's: module.weight
        return wrap(2, root)

    source, target, path = build(saved), build(loaded), tmp_path_factory.mktemp("wrapped") / "w.pt"
    torch.save(source.state_dict(), path)
    models.load_weights(target, path)
    assert values(target) == values(source)


def test_a_misfit_is_refused_whole_and_named(path):
    torch.save({**network(classes=5).state_dict(), "extra": torch.ones(1)}, path)
    target = network().append(nn.Linear(3, 1, bias=False))
    before = values(target)
    with pytest.raises(CheckpointError, match=r"(?s)2\.weight.*extra.*head.weight is \(5, 4\).*\(3, 4\).*ignore="):
        models.load_weights(target, path)
    assert values(target) == before

    report = models.load_weights(target, path, strict=False)
    assert (report.missing, report.unexpected) == (["2.weight"], ["extra"])
    assert report.mismatched == {"head.weight": ((5, 4), (3, 4)), "head.bias": ((5,), (3,))}
    assert torch.equal(target.body.linear.weight, torch.load(path)["body.linear.weight"])


@pytest.mark.parametrize("classes", [3, 5])
def test_ignored_tensors_keep_their_values(path, classes):
    source, target = network(classes), network()
    head = values(target.head)
    report = models.load_weights(target, models.save_weights(source, path), ignore="head")
    assert report.ignored == ["head.weight", "head.bias"]
    assert (values(target.head), values(target.body)) == (head, values(source.body))


def test_a_prefix_is_suggested_and_followed(path):
    source, target = network(), network()
    torch.save({"state_dict": named(model=nn.DataParallel(source), other=nn.Linear(1, 1)).state_dict()}, path)
    with pytest.raises(CheckpointError, match="prefix='model'"):
        models.load_weights(target, path, strict=False)
    models.load_weights(target, path, prefix="model")
    assert values(target) == values(source)


def test_resizing_gives_the_thinned_model(path):
    def build(width):
        return nn.Sequential(
            nn.Conv2d(3, width, 3),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, 2 * width, 3, groups=width),
            nn.GroupNorm(2, 2 * width),
            nn.ConvTranspose2d(2 * width, width, 1),
            nn.Flatten(),
            nn.LayerNorm(width),
            nn.Linear(width, 2),
        )

    thin, full, x = build(3), build(8), torch.randn(4, 3, 5, 5)
    full(x).sum().backward()
    weight = full[0].weight
    report = models.load_weights(full, models.save_weights(thin, path), resize=True)
    assert "2.weight" in report.resized and "7.bias" not in report.resized
    assert repr(full) == repr(thin) and full[0].weight is weight
    assert torch.equal(full(x), thin(x))
    full(x).sum().backward()
    assert weight.grad.shape == (3, 3, 3, 3)


def test_tied_weights_go_both_ways_through_safetensors(tmp_path):
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, n_positions=4)
    source, first, second = (transformers.GPT2LMHeadModel(config) for _ in range(3))
    source.save_pretrained(tmp_path)
    assert "lm_head.weight" not in models.load_weights(first, tmp_path / "model.safetensors").loaded
    models.load_weights(second, models.save_weights(first, tmp_path / "ours.safetensors"))
    assert values(second) == values(source)


def test_a_lazy_layer_takes_its_shape_from_the_file(path):
    source, target = nn.Linear(5, 2), nn.LazyLinear(2)
    models.load_weights(target, models.save_weights(source, path))
    assert values(target) == values(source)


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_a_weight, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: torch.save({"state_dict": {}, "args": argparse.Namespace()}, path), "weights_only=False"),
        (lambda path: torch.save(torch.ones(2), path), "holds a Tensor"),
        (lambda path: torch.save({"other": torch.ones(2)}, path), "another model"),
    ],
)
def test_a_bad_file_is_explained(path, spoil, message):
    spoil(models.save_weights(network(), path))
    with pytest.raises(CheckpointError, match=message):
        models.load_weights(network(), path, strict=False)


def test_a_missing_safetensors_gives_the_command_and_keeps_the_old_file(tmp_path, monkeypatch):
    path = models.save_weights(network(), tmp_path / "w.safetensors")
    before = path.read_bytes()
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    for act in (models.save_weights, models.load_weights):
        with pytest.raises(ModuleNotFoundError, match="pip install safetensors"):
            act(network(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
RENAMED = {
    "ViTForImageClassification": {"image_size": 4, "patch_size": 2},
    "MixtralForCausalLM": {"vocab_size": 9, "num_key_value_heads": 2, "num_local_experts": 2},
}


@pytest.mark.parametrize("kind", RENAMED)
def test_a_file_whose_tensors_save_pretrained_has_renamed_loads(kind, tmp_path):
    def build(**more):
        model = getattr(transformers, kind)
        return model(model.config_class(**SMALL | RENAMED[kind] | more))

    (saved := build()).save_pretrained(tmp_path)
    path, other, deeper = tmp_path / "model.safetensors", build(), build(num_hidden_layers=2)
    assert safetensors.torch.load_file(path).keys() != saved.state_dict().keys()
    before = torch.get_rng_state()
    models.load_weights(other, path)
    assert values(other) == values(saved)
    report = models.load_weights(deeper, path, strict=False)
    assert report.missing == [key for key in deeper.state_dict() if ".1." in key] and not report.unexpected
    assert torch.equal(torch.get_rng_state(), before)
