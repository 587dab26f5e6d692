import pytest

from tests.compile import stand_in
from tests.helpers import as_traced
from torchpipe.compile import compiled_step, cuda_capture, cuda_graph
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
        return as_traced(graph, inputs, graph_pass)

    monkeypatch.setattr(inductor, "generate_kernels", noting)
    monkeypatch.setattr(compiled_step, "PATIENCE", 0)
    return graphs


class RealGraphs(stand_in.StandIn):
    """Counts the captures and replays on a GPU."""

    def warm_up(self, function, device):
        return cuda_capture.warm_up(function, device)

    def capture(self, function, device):
        graph, number = cuda_capture.capture(function, device), len(self.graphs)
        self.graphs.append(None)
        return graph._replace(replay=lambda: (self.replayed.append(number), graph.replay()))


@pytest.fixture
def graphs(monkeypatch, request):
    """CUDA graphs: real ones in a test that takes ``device``, if that is a GPU, and else the stand-in."""
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda":
        monkeypatch.setitem(cuda_graph.CAPTURE_BY_DEVICE, "cuda", real := RealGraphs())
        yield real
    else:
        with stand_in.installed(stand_in.StandIn()) as installed:
            yield installed


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
