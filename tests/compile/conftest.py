import pytest
import torch

from torchpipe.compile import compiled_step
from torchpipe.compile.torch_private import inductor


def pytest_configure(config):
    config.addinivalue_line("markers", "inductor: generates real kernels, which takes seconds")


@pytest.fixture(autouse=True)
def compiled(request, monkeypatch):
    """Compile every graph at first sight, and list them. Only marked tests pay for generating kernels."""
    graphs, generate = [], inductor.generate_kernels

    def noting(graph, inputs, graph_pass):
        graphs.append(graph)
        if request.node.get_closest_marker("inductor") or request.node.get_closest_marker("cuda"):
            return generate(graph, inputs, graph_pass)
        return (
            graph if any(getattr(each, "requires_grad", False) for each in inputs) else torch.no_grad()(graph.forward)
        )

    monkeypatch.setattr(inductor, "generate_kernels", noting)
    monkeypatch.setattr(compiled_step, "PATIENCE", 0)
    return graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
