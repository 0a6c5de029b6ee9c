"""The published models in JAX, with folded norms, joined projections and channels last."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..models import MINILM_EPSILON, MINILM_HEADS, MINILM_LAYERS, RESNET_BLOCKS, load_weights
from ..rows import Data, Row


def weights_for(row: Row) -> Data:
    """In the orders that XLA's kernels take, so that no run has to transpose them."""
    orders = {2: (1, 0), 4: (0, 2, 3, 1) if row.device == "cuda" else (2, 3, 1, 0)}
    return {
        name: np.ascontiguousarray(array.transpose(orders.get(array.ndim))) if "_weight" in name else array
        for name, array in load_weights(row).items()
    }


def dense(w: Any, name: str, x: Any) -> Any:
    return x @ w[f"{name}_weight"] + w[f"{name}_bias"]


def minilm(w: Any, tokens: Any, mask: Any, types: Any) -> Any:
    def normalize(name: str, x: Any) -> Any:
        standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=MINILM_EPSILON).astype(x.dtype)
        return standard * w[f"{name}_weight"] + w[f"{name}_bias"]

    n, t = tokens.shape
    x = normalize("norm", w["word"][tokens] + w["token_type"][types] + w["position"][:t])
    visible = jnp.broadcast_to(mask[:, None, None] != 0, (n, 1, t, t))
    kernel = "xla" if jax.default_backend() == "cpu" else "cudnn"
    for i in range(MINILM_LAYERS):
        q, k, v = (part.reshape(n, t, MINILM_HEADS, -1) for part in jnp.split(dense(w, f"qkv{i}", x), 3, -1))
        attended = jax.nn.dot_product_attention(q, k, v, mask=visible, implementation=kernel).reshape(x.shape)
        x = normalize(f"mix_norm{i}", x + dense(w, f"mix{i}", attended))
        hidden = jax.nn.gelu(dense(w, f"up{i}", x), approximate=False)
        x = normalize(f"down_norm{i}", x + dense(w, f"down{i}", hidden))
    return [x]


def resnet(w: Any, images: Any) -> Any:
    def convolve(name: str, x: Any, stride: int = 1) -> Any:
        weight = w[f"{name}_weight"]
        layouts = ("NHWC", "HWIO" if jax.default_backend() == "cpu" else "OHWI", "NHWC")
        padding = [(weight.shape[1] // 2,) * 2] * 2
        result = lax.conv_general_dilated(x, weight, (stride, stride), padding, dimension_numbers=layouts)
        return result + w[f"{name}_bias"]

    relu = jax.nn.relu
    x = relu(convolve("stem", images.transpose(0, 2, 3, 1), 2))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for i, stride in enumerate(RESNET_BLOCKS):
        residual = convolve(f"shortcut{i}", x, stride) if i == 0 or stride > 1 else x
        x = relu(convolve(f"filter{i}", relu(convolve(f"reduce{i}", x)), stride))
        x = relu(convolve(f"expand{i}", x) + residual)
    return [dense(w, "head", x.mean((1, 2)))]
