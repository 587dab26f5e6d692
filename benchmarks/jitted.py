"""The two MLPs of ``benchmarks.workloads`` as one jitted JAX step, with AdamW inside it."""

import jax
from jax import numpy as jnp
from torch import nn

RATE, BETAS, EPS, DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01  # torch's defaults


def _array(tensor):
    return jnp.array(tensor.detach().numpy())


def _loss(parameters, statistics, layers, key, x, labels):
    following = []
    for layer, own, running in zip(layers, parameters, statistics):
        if isinstance(layer, nn.Linear):
            x = x @ own[0] + own[1]
        elif isinstance(layer, nn.BatchNorm1d):
            mean, variance = x.mean(0), x.var(0)
            x = (x - mean) * jax.lax.rsqrt(variance + layer.eps) * own[0] + own[1]
            running = [old + layer.momentum * (new - old) for old, new in zip(running, (mean, variance))]
        elif isinstance(layer, nn.Dropout):
            key, spent = jax.random.split(key)
            x = x * jax.random.bernoulli(spent, 1 - layer.p, x.shape) / (1 - layer.p)
        else:
            x = jax.nn.relu(x)
        following.append(running)
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean(), (following, key)


def jitted(workload):
    """What trains for one pass."""
    layers = list(workload.model)

    def step(state, x, labels):
        parameters, means, squares, statistics, key, count = state
        gradients, (statistics, key) = jax.grad(_loss, has_aux=True)(parameters, statistics, layers, key, x, labels)
        means = jax.tree.map(lambda m, g: BETAS[0] * m + (1 - BETAS[0]) * g, means, gradients)
        squares = jax.tree.map(lambda v, g: BETAS[1] * v + (1 - BETAS[1]) * g * g, squares, gradients)
        first, second = (1 / (1 - beta**count) for beta in BETAS)

        def moved(parameter, mean, square):
            return parameter * (1 - RATE * DECAY) - RATE * first * mean / (jnp.sqrt(square * second) + EPS)

        return jax.tree.map(moved, parameters, means, squares), means, squares, statistics, key, count + 1

    step = jax.jit(step, donate_argnums=0)
    parameters = [[_array(parameter).T for parameter in layer.parameters()] for layer in layers]
    moments = [jax.tree.map(jnp.zeros_like, parameters) for _ in BETAS]
    statistics = [[_array(buffer) for buffer in layer.buffers() if buffer.ndim] for layer in layers]
    state = parameters, *moments, statistics, jax.random.key(0), jnp.ones(())
    batches = jax.tree.map(_array, workload.batches)

    def one_pass():
        nonlocal state
        for batch in batches:
            state = step(state, *batch)
        jax.block_until_ready(state)

    return one_pass
