"""Load, inspect, change and time a model."""

from torchpipe.models.class_indices import class_names, one_hot
from torchpipe.models.global_seed import seed
from torchpipe.models.optimizers import decay_groups, learning_rates, set_learning_rate
from torchpipe.models.sizes import Memory, Summary, format_size, memory, parse_size, summary
from torchpipe.models.surgery import find_layers, find_parameters, freeze, replace, unfreeze
from torchpipe.models.tensors import density, mask_difference, sample, sparsity
from torchpipe.models.timing import Benchmark, Timing, benchmark
from torchpipe.models.weights import LoadReport, average_weights, load_weights, save_weights

__all__ = [
    "Benchmark",
    "LoadReport",
    "Memory",
    "Summary",
    "Timing",
    "average_weights",
    "benchmark",
    "class_names",
    "decay_groups",
    "density",
    "find_layers",
    "find_parameters",
    "format_size",
    "freeze",
    "learning_rates",
    "load_weights",
    "mask_difference",
    "memory",
    "one_hot",
    "parse_size",
    "replace",
    "sample",
    "save_weights",
    "seed",
    "set_learning_rate",
    "sparsity",
    "summary",
    "unfreeze",
]
