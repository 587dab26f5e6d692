import copy
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

from torchpipe import export, layers, models

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
# 17 takes torch's tracing exporter, and 18 the one built on torch.export.
both_exporters = pytest.mark.parametrize("opset", [17, 18])


@pytest.fixture
def net():
    net = nn.Sequential(layers.Conv2d(3, 4), nn.Dropout(), nn.Flatten(), nn.Linear(4 * 6 * 6, 3))
    net(images(8))
    return net


def images(count):
    return torch.randn(count, 3, 6, 6)


def run(path, options=None, **inputs):
    session = onnxruntime.InferenceSession(path, options)
    arrays = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.tensor(array) for output, array in zip(session.get_outputs(), arrays)}


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Pair(nn.Module):
    def forward(self, left, right, scale=1):
        return {"total": (left.sum(1) - right) * scale, "left": left + 1}


@both_exporters
@pytest.mark.parametrize("fold", [True, False])
def test_onnx_runs_at_another_batch_size_with_the_opset_and_folding_asked_for(net, tmp_path, opset, fold):
    path = export.onnx(
        nn.DataParallel(net), images(1), tmp_path / "new" / "é m.onnx", opset=opset, fold_batch_norm=fold
    )
    x = images(7)
    torch.testing.assert_close(run(path, input=x)["output"], net.eval()(x))
    assert onnx.load(path).opset_import[0].version == opset
    assert ("BatchNormalization" in operators(path)) != fold
    assert "3.weight" in [weight.name for weight in onnx.load(path).graph.initializer]
    assert list(path.parent.iterdir()) == [path]


@both_exporters
def test_a_mapping_names_the_inputs_and_outputs(tmp_path, opset):
    sample = {"right": torch.randn(2), "labels": torch.ones(2), "scale": 3, "left": torch.randn(2, 4)}
    path = export.onnx(Pair(), sample, tmp_path / "m.onnx", opset=opset, dynamic={0: "batch", 1: "tokens"})
    left, right = torch.randn(5, 9), torch.randn(5)
    expected = {"total": 3 * (left.sum(1) - right), "output_left": left + 1}
    torch.testing.assert_close(run(path, left=left, right=right), expected)


def test_a_tuple_takes_given_names_and_dimensions_per_input(tmp_path):
    names = {"input_names": ["a", "b"], "output_names": ["c", "d"], "dynamic": {"a": {1: "tokens"}}}
    path = export.onnx(Pair(), (torch.randn(2, 4), torch.randn(2)), tmp_path / "m.onnx", opset=13, **names)
    a, b = torch.randn(2, 9), torch.randn(2)
    torch.testing.assert_close(run(path, a=a, b=b), {"c": a.sum(1) - b, "d": a + 1})
    assert [entry.shape for entry in onnxruntime.InferenceSession(path).get_inputs()] == [[2, "tokens"], [2]]


def test_the_vision_transformer_exports(tmp_path):
    model, x = layers.VisionTransformer(6, 3, 4, width=6, depth=1, dropout=0.5), images(5)
    path = export.onnx(model, images(2), tmp_path / "m.onnx")
    torch.testing.assert_close(run(path, input=x)["output"], model.eval()(x))


def test_a_transformer_encoder_exports_with_its_padding_mask(tmp_path):
    net = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    sample = {"src": torch.randn(2, 5, 4), "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    export.program(net, sample, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(**sample), net(**sample))
    assert net.use_nested_tensor


def test_an_opset_that_torch_swaps_is_an_error(net, tmp_path):
    with pytest.raises(export.ExportError, match="opset"):
        export.onnx(net, images(2), tmp_path / "m.onnx", opset=99)
    assert not list(tmp_path.iterdir())


def test_weights_in_a_file_of_their_own_keep_their_link(net, tmp_path, monkeypatch):
    save = torch.onnx.ONNXProgram.save  # it does this unasked above 2 GB
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", lambda self, path: save(self, path, external_data=True))
    path, x = export.onnx(net, images(2), tmp_path / "m.onnx"), images(3)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    torch.testing.assert_close(run(path, input=x)["output"], net.eval()(x))


def traced_onnx(*args, **kwargs):
    return export.onnx(*args, opset=17, **kwargs)


@pytest.mark.parametrize(
    ("write", "function", "message"),
    [
        (traced_onnx, lambda x: x / len(x), "differs at batch=1"),
        (export.onnx, lambda x: x / len(x), "batch=1|could not export"),
        (export.torchscript, lambda x: x / len(x), "differs at batch=1"),
        (export.program, lambda x: x / len(x), "dynamic=False"),
        (traced_onnx, lambda x: x + torch.rand_like(x), "differs on the sample"),
        (traced_onnx, lambda x: torch.linalg.eigvalsh(x), "could not export"),
    ],
)
def test_a_wrong_export_is_refused_and_the_old_file_stays(tmp_path, write, function, message):
    path = tmp_path / "model"
    path.write_text("old")
    with pytest.raises(export.ExportError, match=message):
        write(Function(function), torch.randn(3, 3), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_model_of_one_batch_size_is_exported_without_a_word(tmp_path):
    model, x = Function(lambda x: x.view(6)), torch.randn(3, 2)
    assert torch.equal(run(traced_onnx(model, x, tmp_path / "m.onnx"), input=x)["output"], x.view(6))


def test_a_model_that_takes_only_multiples_is_checked_at_one(tmp_path):
    with pytest.raises(export.ExportError, match="differs at batch=200"):
        export.torchscript(Function(lambda x: x.view(-1, 100) / len(x)), torch.randn(100), tmp_path / "m.pt")


class Quantizable(nn.Sequential):
    def __init__(self, backend):
        body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)]
        super().__init__(quantization.QuantStub(), *body, quantization.DeQuantStub())
        self.qconfig = quantization.get_default_qat_qconfig(backend)
        quantization.fuse_modules_qat(self, ["1", "2", "3"], inplace=True)
        quantization.prepare_qat(self, inplace=True)


@pytest.mark.filterwarnings("ignore:.*(reduce_range|quantized tensor creation)")
@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_a_quantization_aware_model_gives_qdq(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", backend)
    model = Quantizable(backend)
    with pytest.raises(ValueError, match="seen no data"):
        export.onnx(model, images(2), tmp_path / "m.onnx")
    for _ in range(3):
        model(images(16))
    before = copy.deepcopy(model.state_dict())
    folder = export.bundle(model, images(2), tmp_path / "bundle")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    graph = onnx.load(folder / "model.onnx").graph
    makers = {output: node.op_type for node in graph.node for output in node.output}
    products = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    assert [makers[node.input[1]] for node in products] == ["DequantizeLinear"] * 2
    assert "BatchNormalization" not in makers.values()

    x, step = images(9), float(model[5].activation_post_process.scale)
    expected = model.eval().apply(quantization.disable_observer)(x)
    options = onnxruntime.SessionOptions()
    if backend == "qnnpack":  # it uses all eight bits, at which x86's integer kernels saturate on CPUs without VNNI
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    output = run(folder / "model.onnx", options, input=x)["output"]
    torch.testing.assert_close(output, expected, rtol=0, atol=2.1 * step)
    again = Quantizable(backend)
    models.load_weights(again, folder / "weights.pt")
    assert torch.equal(again.eval().apply(quantization.disable_observer)(x), expected)
    assert "QuantizeLinear" in operators(export.onnx(quantization.convert(model), x, tmp_path / "converted.onnx"))


def test_export_needs_no_torch_ao(net, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if f"{name}.".startswith("torch.ao.")]:
        monkeypatch.setitem(sys.modules, name, None)
    for path in Path(export.__file__).parent.glob("*.py"):
        runpy.run_path(path)
    loaded = torch.jit.load(export.torchscript(net, x := images(2), tmp_path / "net.pt"))
    torch.testing.assert_close(loaded(x), net.eval()(x))


def test_a_pruned_model_exports_its_zeros_and_keeps_its_masks(tmp_path):
    model = prune.l1_unstructured(nn.Linear(4, 5), "weight", 0.5)
    path = traced_onnx(model, torch.randn(2, 4), tmp_path / "m.onnx")
    weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in onnx.load(path).graph.initializer}
    assert weights.keys() == {"weight", "bias"} and np.mean(weights["weight"] == 0) == 0.5
    assert prune.is_pruned(model)


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize("options", [{}, {"method": "script"}])
def test_scripting_keeps_both_branches(tmp_path, options):
    loaded = torch.jit.load(export.torchscript(Branching(), torch.ones(2), tmp_path / "m.pt", **options))
    assert loaded(-torch.ones(3)).tolist() == [-2] * 3


def traced(*args):
    return export.torchscript(*args, method="trace")


@pytest.mark.parametrize("write", [traced, traced_onnx, export.onnx, export.program])
def test_no_exporter_keeps_one_side_of_a_branch(tmp_path, write):
    with pytest.raises(export.ExportError, match=r"branch.*torch\.where"):
        write(Branching(), torch.ones(2), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def through_a_buffer(x):
    copy = torch.zeros(2, 3)
    copy[0].add_(x[0])
    return x if copy.sum() > -99 else -x


def clamps_outliers(x):
    if (x > 99).any():
        x = x.clamp(max=99)
    return x + 1


READS = {
    "rare": clamps_outliers,
    "buffer": through_a_buffer,
    "item": lambda x: x + x.argmax(1).max().item(),
    "list": lambda x: x[:, x[0].argsort().tolist()],
    "numpy": lambda x: x * float(np.sign(x.numpy()[0, 0])),
    "equal": lambda x: -x if torch.equal(x, -x) else x + 1,
    "named tuple": lambda x: -x if x.max(0).values[0] > 99 else x + 1,
    "selected": lambda x: -x if x[x > 99].numel() > 0 else x + 1,
    "shape": lambda x: -x if torch.nonzero(x > 99).shape[0] else x + 1,
    "length": lambda x: x + len(torch.where(x > 99)[0]),
    "loop": lambda x: x + sum(value for value in x[x > 0][:1]),
}


@pytest.mark.parametrize("write", [traced, traced_onnx])
@pytest.mark.parametrize("read", READS)
def test_data_that_reaches_python_is_refused_with_its_line(tmp_path, write, read):
    with pytest.raises(export.ExportError, match=r"reads its data in Python, in .*test_export.py, line"):
        write(Function(READS[read]), torch.rand(2, 3), tmp_path / "model")


def test_a_branch_that_cannot_be_scripted_is_refused(tmp_path):
    with pytest.raises(export.ExportError, match=r"could not script.*reads its data"):
        export.torchscript(Function(READS["numpy"]), torch.rand(2, 3), tmp_path / "model")


def test_a_copy_of_the_data_is_not_kept_as_a_constant(tmp_path):
    with pytest.raises(export.ExportError, match="half the sample's values"):
        traced(Function(lambda x: x + torch.tensor([x[0, 0]])), torch.rand(2, 3), tmp_path / "model")


class Careful(nn.Linear):
    """It branches on sizes and weights, checks its data, and computes with numbers that stay tensors."""

    def forward(self, x):
        assert x.isfinite().all() and x.max().item() < 99
        if (x < -99).any():
            raise ValueError(f"{x.min().item()} is too low")
        if x.std() > 99:
            print("wide")
        if x.size(1) == 3 and x.shape[0] > 0 and self.bias.to(x).abs().sum() > 0 and x.new_ones(1).item():
            x = torch.where(x > 0, x, -x)
        count = (x[0] > 0.5).sum()
        rows = sum(row for row in x.T) + x[:, :count].sum(1) + torch.arange(count).sum() + x[0][x[0] > 0.5].sum()
        return super().forward(x) * rows[:, None]


@pytest.mark.parametrize("write", [traced, traced_onnx])
def test_a_model_that_only_checks_its_data_is_traced(tmp_path, write):
    model, x = Careful(3, 2), torch.tensor([[0.9, 0.8, -0.7]])
    path = write(model, torch.tensor([[0.9, 0.1, 0.2]] * 2), tmp_path / "model")
    got = torch.jit.load(path)(x) if write is traced else run(path, input=x)["output"]
    torch.testing.assert_close(got, model(x))


def test_a_bundle_holds_everything_and_leaves_the_module_alone(net, tmp_path):
    net[0].norm.eval()
    sample, x = images(1), images(5)
    weights, modes = copy.deepcopy(net.state_dict()), [layer.training for layer in net.modules()]
    generator = torch.get_rng_state()
    folder = export.bundle(net, sample, tmp_path / "out", labels=[2], classes={2: "ç", 0: "a", 1: "b"})
    assert modes == [layer.training for layer in net.modules()] and torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)

    manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
    files = {kind: folder / name for kind, name in manifest["files"].items()}
    assert (manifest["version"], manifest["classes"]) == (1, ["a", "b", "ç"])
    assert set(folder.iterdir()) == {*files.values(), folder / "manifest.json"}
    expected = net.eval()(x)
    torch.testing.assert_close(run(files["onnx"], input=x)["output"], expected)
    torch.testing.assert_close(torch.export.load(files["program"]).module()(x), expected)
    torch.testing.assert_close(torch.jit.load(files["torchscript"])(x), expected)
    torch.testing.assert_close(torch.load(files["weights"]), dict(weights))
    with np.load(files["samples"]) as arrays:
        stored = {key: torch.tensor(array) for key, array in arrays.items()}
    wanted = {"inputs/input": sample, "outputs/output": net(sample), "labels/label": torch.tensor([2])}
    torch.testing.assert_close(stored, wanted)
    with pytest.raises(FileExistsError, match="another path"):
        export.bundle(net, sample, folder)


def test_a_bundle_fills_the_working_folder_or_leaves_it_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(export.ExportError):
        export.bundle(Branching(), torch.ones(2), ".", formats={"torchscript": {"method": "trace"}})
    assert not list(tmp_path.iterdir())
    export.bundle(nn.ReLU(), torch.ones(2, 2), ".", formats=[], labels=["é", "b"], classes=np.array([3, 7]))
    assert sorted(map(str, Path().iterdir())) == ["manifest.json", "samples.npz", "weights.pt"]
    assert json.loads(Path("manifest.json").read_bytes())["classes"] == [3, 7]
    with np.load("samples.npz") as arrays:
        assert arrays["labels/label"].tolist() == ["é", "b"]


@pytest.mark.parametrize("classes", ["cat", {"cat": 0, "dog": 1}])
def test_classes_that_are_no_names_by_index_are_refused(tmp_path, classes):
    with pytest.raises(ValueError, match="a mapping from label to name"):
        export.bundle(nn.ReLU(), torch.ones(2, 2), tmp_path, classes=classes)


@pytest.mark.parametrize("write", [export.bundle, export.onnx, export.samples, export.torchscript])
def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        write(nn.ReLU(), torch.ones(2), "memory://bucket/model")
    assert not list(tmp_path.iterdir())


def test_the_samples_have_the_onnx_files_names_where_an_output_is_named_as_an_input(tmp_path):
    sample = {"left": torch.randn(2, 3), "right": torch.randn(2)}
    export.bundle(Pair(), sample, tmp_path, formats={"onnx": {"opset": 17}})
    with np.load(tmp_path / "samples.npz") as arrays:
        stored = {key[8:]: torch.tensor(array) for key, array in arrays.items() if key.startswith("outputs/")}
    torch.testing.assert_close(run(tmp_path / "model.onnx", **sample), stored)


def test_tracing_keeps_the_weight_of_an_l1_loss(tmp_path):
    weight, x = torch.tensor([1.0, 5.0]), torch.randn(2)
    model = Function(lambda x: nn.functional.l1_loss(x, torch.zeros(2), reduction="none", weight=weight))
    path = export.torchscript(model, x, tmp_path / "m.pt", method="trace", dynamic=False)
    torch.testing.assert_close(torch.jit.load(path)(x), weight * x.abs())


def test_a_failed_bundle_leaves_nothing(tmp_path):
    formats = {"torchscript": {"method": "script"}, "program": {}}
    with pytest.raises(export.ExportError, match="go without 'program'"):
        export.bundle(Branching(), torch.ones(2), tmp_path / "out", formats=formats)
    assert not list(tmp_path.iterdir())


def test_samples_hold_the_inputs_from_before_an_in_place_change(tmp_path):
    x = -torch.ones(2, dtype=torch.bfloat16)
    with np.load(export.samples(nn.ReLU(inplace=True), {"input": x, "labels": x}, tmp_path / "no suffix")) as arrays:
        stored = {key: array.tolist() for key, array in arrays.items()}
    assert stored == {"inputs/input": [-1, -1], "outputs/output": [0, 0], "labels/label": x.tolist()}


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_a_missing_extra_gives_the_command(net, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install {package}`.*\[onnx\]"):
        export.onnx(net, images(2), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": (torch.zeros(2, 3, 6, 6), torch.zeros(2))}, "without the targets"),
        ({"sample": np.zeros((2, 3, 6, 6))}, "as_tensor"),
        ({"input_names": ["a", "b"]}, r"each of \['input'\]"),
        ({"output_names": ["input"]}, "of its own"),
        ({"dynamic": {"x": {0: "batch"}}}, r"inputs \['input'\]"),
        ({"dynamic": {"input": {4: "depth"}}}, "it has 4"),
        ({"dynamic": {1: "side", 2: "side"}}, "sizes 3 and 6"),
    ],
)
def test_bad_arguments_name_the_repair(net, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export.onnx(net, **{"sample": images(2), "path": tmp_path / "m.onnx", **options})
