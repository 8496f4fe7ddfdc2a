"""A Flax NNX transformer of 84 million parameters that computes in bfloat16."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

VOCABULARY, WIDTH, DEPTH, HEADS = 8192, 1024, 6, 8


class Block(nnx.Module):
    def __init__(self, width, rngs):
        options = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.norm1, self.norm2 = nnx.RMSNorm(width, **options), nnx.RMSNorm(width, **options)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, **options)
        self.mix = nnx.Linear(width, width, use_bias=False, **options)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, **options)
        self.down = nnx.Linear(4 * width, width, use_bias=False, **options)

    def __call__(self, x):
        heads = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x = x + self.mix(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Pooler(nnx.Module):
    def __call__(self, losses, mask):
        return ((losses * mask).sum(1) / mask.sum(1)).mean()


class Transformer(nnx.Module):
    def __init__(self, rngs, width=WIDTH):
        self.embed = nnx.Embed(VOCABULARY, width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(DEPTH)])
        self.pool = Pooler()

    def __call__(self, tokens, mask):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = self.embed.attend(x).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return self.pool(losses, mask)
