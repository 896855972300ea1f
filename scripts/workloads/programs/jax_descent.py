"""Runs compiled gradient descent with JAX on the CPU."""

import jax

import marey


def loss(weights: jax.Array) -> jax.Array:
    return (jax.numpy.tanh(weights @ weights) ** 2).mean()


jax.config.update("jax_platforms", "cpu")
descend = jax.jit(lambda weights: weights - jax.grad(loss)(weights))
weights = jax.random.normal(jax.random.key(0), (256, 256)) / 16
for _ in range(100):
    with marey.span("descend"):
        weights = descend(weights).block_until_ready()
    marey.step()
print(f"loss {loss(weights):.4f}")
