"""The two MLPs of ``benchmarks.workloads``, with the full update of ``benchmarks.loops`` as one jitted JAX step."""

import jax
import optax
from jax import numpy as jnp
from torch import nn

from benchmarks.loops import EMA_DECAY, HORIZON, MAX_NORM, RATE

WEIGHT_DECAY = 0.01  # torch's default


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
    loss = optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()
    return loss, ((x.argmax(1) == labels).sum(), following, key)


def jitted(workload):
    """What trains for one pass, and gives its summary."""
    layers, rates = list(workload.model), optax.cosine_decay_schedule(RATE, HORIZON)
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adamw(rates, weight_decay=WEIGHT_DECAY))
    differentiated = jax.value_and_grad(_loss, has_aux=True)

    def step(state, sums, x, labels):
        parameters, moments, average, statistics, key = state
        (loss, (right, statistics, key)), gradients = differentiated(parameters, statistics, layers, key, x, labels)
        updates, moments = optimizer.update(gradients, moments, parameters)
        parameters = optax.apply_updates(parameters, updates)
        average = optax.incremental_update(parameters, average, 1 - EMA_DECAY)
        return (parameters, moments, average, statistics, key), sums + jnp.stack([loss, right])

    step = jax.jit(step, donate_argnums=(0, 1))
    parameters = [[_array(parameter).T for parameter in layer.parameters()] for layer in layers]
    statistics = [[_array(buffer) for buffer in layer.buffers() if buffer.ndim] for layer in layers]
    state = parameters, optimizer.init(parameters), jax.tree.map(jnp.copy, parameters), statistics, jax.random.key(0)
    batches = jax.tree.map(_array, workload.batches)
    samples = sum(len(labels) for _, labels in batches)

    def one_pass():
        nonlocal state
        sums = jnp.zeros(2)
        for batch in batches:
            state, sums = step(state, sums, *batch)
        loss, right = sums.tolist()
        return {"loss": loss / len(batches), "accuracy": right / samples}

    return one_pass
