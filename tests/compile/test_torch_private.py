"""A private name that torch has dropped costs its feature with a warning, and never a bug fix or the import."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.compile.runs import assert_as_eager, network, one_warning, training
from tests.compile.test_optimizers import KINDS, fused_steps
from tests.compile.test_side_effects import hooking, meddled
from tests.processes import run_script
from torchpipe.compile import torch_private
from torchpipe.compile.torch_private import dynamo, lookup

FOLDER = Path(tp.__file__).parent / "compile"
PROXY = "torch._dynamo.variables.dicts:SideEffectsProxyDict"


@pytest.fixture
def hide(monkeypatch):
    """Hide a name from torchpipe only. Deleting the name would also break torch's own code."""
    hidden, resolve = [], lookup._resolved

    def clear_caches():
        lookup.optional.cache_clear()
        torch_private.private_op.cache_clear()
        torch_private.fused_kernel.cache_clear()

    monkeypatch.setattr(lookup, "_resolved", lambda path: resolve("torch:gone" if path in hidden else path))
    clear_caches()
    yield lambda path: hidden.append(path) or f"has no {path.replace(':', '.')}"
    clear_caches()


def trained(compile):
    net = network()
    return training(net, compile).run(), net.state_dict()


@pytest.mark.parametrize(
    "path",
    [
        "torch._dynamo.variables.torch:TorchInGraphFunctionVariable._get_handlers",
        "torch._dynamo.output_graph:OutputGraph._check_requires_grad_intermediate_outputs",
        "torch._dynamo.variables.tensor:TensorVariable.call_method",
        "torch._dynamo.variables.misc:LoggingLoggerVariable.call_method",
        "torch._dynamo.variables.functions:SkipFunctionVariable.call_function",
        PROXY,
        "torch._dynamo.config:skip_nnmodule_hook_guards",
        "torch._dynamo:run",
        "torch._dynamo.eval_frame:reset_code",
        "torch:Tensor._backward_hooks",
    ],
)
def test_without_a_name_that_tracing_needs_the_step_runs_eagerly(path, hide, compiled):
    if lookup.find(path) is None:
        pytest.skip("this torch is older than the name")
    assert_as_eager(trained, warns=f"runs eagerly: torch {torch.__version__} {hide(path)}")
    assert not compiled


@pytest.mark.skipif(lookup.find(PROXY) is None, reason="this torch does not have the bug")
def test_a_renamed_attribute_does_not_turn_the_fix_for_side_effects_off(monkeypatch):
    def renamed(self, item, tx):
        self.table = tx.output.side_effects

    monkeypatch.setattr(lookup.find(PROXY), "__init__", renamed)
    with pytest.warns(tp.TorchpipeWarning, match=r"runs eagerly: .* has no .*SideEffectsProxyDict\.side_effects"):
        assert_as_eager(meddled(hooking))


def test_a_name_may_be_missing_only_in_a_torch_that_is_older_than_the_name(compiled, monkeypatch):
    monkeypatch.setitem(dynamo._SETTINGS, "new_setting", False)
    monkeypatch.setitem(lookup._ADDED_IN, "new_setting", "2.0")
    assert_as_eager(trained, warns="has no torch._dynamo.config.new_setting")
    assert not compiled
    monkeypatch.setitem(lookup._ADDED_IN, "new_setting", "99.0")
    assert_as_eager(trained)
    assert compiled


def test_without_a_table_of_global_hooks_the_step_runs_eagerly(compiled, monkeypatch):
    monkeypatch.setattr(torch_private, "_GLOBAL_HOOK_TABLES", ["_global_hooks_of_old"])
    assert_as_eager(trained, warns="has no torch.nn.modules.module._global_hooks_of_old")
    assert not compiled


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("path", "consequence"),
    [
        ("torch.fx.experimental.proxy_tensor:make_fx", "runs on torch's own kernels, as none could be generated"),
        ("torch._inductor.config:fallback_random", "runs on torch's own kernels, as none could be generated"),
        ("torch._inductor.async_compile:AsyncCompile.cpp_pybinding", "compiling takes about twice as long"),
        ("torch._inductor.output_code:CompiledFxGraph.post_compile", "each step has more overhead"),
        ("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default", "torchpipe's faster CPU operators"),
    ],
)
def test_without_a_name_that_only_speed_needs_the_step_stays_a_graph(path, consequence, hide, compiled):
    def run(compile):
        net = nn.Linear(4, 3)
        return training(net, compile).run(), net.state_dict()

    assert_as_eager(run, warns=f"{consequence}: torch {torch.__version__} {hide(path)}")
    assert compiled or "make_fx" in path


@pytest.mark.parametrize("path", ["torch:_fused_adam_", "torch._C._dynamo.guards:TensorGuards"])
def test_without_a_name_that_a_fused_step_needs_the_optimizer_steps_itself(path, hide):
    with one_warning(f"optimizers run their own step: torch {torch.__version__} {hide(path)}"):
        assert not any(fused_steps(KINDS["Adam"]))


def test_without_a_table_of_step_hooks_the_optimizer_steps_itself(hide):
    optimizer = torch.optim.SGD(network().parameters())
    del optimizer._optimizer_step_pre_hooks
    with one_warning("_optimizer_step_pre_hooks"):
        assert torch_private.has_step_hooks(optimizer)


def test_no_private_name_is_looked_up_on_import():
    script = """
import pkgutil, torch._dynamo, tests.processes
tests.processes.forget_torchpipe()
pkgutil.resolve_name = lambda _: 1 / 0
import torchpipe.compile
"""
    done = run_script("-c", script)
    assert done.returncode == 0, done.stderr


def test_private_torch_api_is_used_only_in_torch_private():
    private = re.compile(r"\b(?:torch|aten)\b[\w.]*\._[a-zA-Z]|\.(?:meta|fake_mode|_version)\b")
    files = [path for path in FOLDER.rglob("*.py") if "torch_private" not in path.parts]
    assert [path.name for path in files if private.search(path.read_text())] == []
