from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.functional import FunctionalPeer


class Jax(FunctionalPeer):
    library, np = jax, jnp
    relu, gelu = staticmethod(jax.nn.relu), staticmethod(jax.nn.gelu)

    def tensor(self, array: np.ndarray) -> jax.Array:
        return jnp.array(array)

    def memory_of(self, compiled: Any) -> int:
        memory = compiled.memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results

    def layer_norm(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return (jax.nn.standardize(x.astype("float32"), epsilon=1e-5) * scale + bias).astype(x.dtype)

    def cross_entropy(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        logits = logits.astype("float32")
        return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0])

    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        fused = "cudnn" if q.dtype == jnp.bfloat16 and jax.default_backend() == "gpu" else None
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=fused)

    def scan(self, step: Any, carry: Any, rows: Any) -> Any:
        return jax.lax.scan(lambda carry, row: (step(carry, row), None), carry, rows)[0]

    def conv_block(self, x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.lax.reduce_window(jax.nn.relu(x + bias), -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def lstm(self, x: jax.Array, input_weight: jax.Array, hidden_weight: jax.Array, bias: jax.Array) -> jax.Array:
        def step(state: tuple, projected: jax.Array) -> tuple:
            h, c = state
            enter, keep, new, show = jnp.split(projected + h @ hidden_weight, 4, axis=1)
            c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(enter) * jnp.tanh(new)
            h = jax.nn.sigmoid(show) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((x.shape[0], hidden_weight.shape[0]))
        return jax.lax.scan(step, (zeros, zeros), x.swapaxes(0, 1) @ input_weight + bias)[1].swapaxes(0, 1)


def make(device: str, without_tf32: bool) -> Jax:
    jax.config.update("jax_platforms", device)
    if without_tf32:
        jax.config.update("jax_default_matmul_precision", "highest")
    return Jax()
