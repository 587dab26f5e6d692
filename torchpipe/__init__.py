"""Train PyTorch models with small operators that chain with ``**``."""

from torchpipe.core.errors import PipelineError, TorchpipeWarning

__all__ = ["PipelineError", "TorchpipeWarning"]
