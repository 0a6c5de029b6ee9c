"""Continues a text with GPT-2, built in Plait's own API from its safetensors.

The tokens, the position and the key-value caches are variables that a step updates in place. One plan
therefore serves every position, and a step allocates nothing. Needs `pip install huggingface_hub tokenizers`.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import plait
from plait import Tensor


class Decoder:
    """One greedy step: reads the token at `position`, and writes the next unless the prompt has it."""

    def __init__(self, model: str, prompt: list[int], length: int, int8: bool = False) -> None:
        self.config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
        if not 0 < len(prompt) < length <= self.config["n_positions"]:
            sys.exit(f"it needs a prompt and new tokens, at most {self.config['n_positions']} together")
        arrays = plait.load_safetensors(hf_hub_download(model, "model.safetensors"))
        self.arrays = {name.removeprefix("transformer."): array for name, array in arrays.items()}
        self.graph = plait.Graph()
        self.length, self.int8 = length, int8
        self.tokens = self.graph.variable("tokens", np.array(prompt + [-1] * (length - len(prompt)), "int64"))
        self.position = self.graph.variable("position", np.int64(0))

    def weight(self, name: str) -> Tensor:
        return self.graph.constant(self.arrays[name])

    def matrix(self, name: str, outputs_axis: int) -> tuple[Tensor, Tensor | None]:
        """With `int8`: 8-bit codes, and a scale for each output."""
        if not self.int8:
            return self.weight(name), None
        values = self.arrays[name].numpy()
        scales = np.abs(values).max(1 - outputs_axis, keepdims=True).clip(min=1e-30) / 127
        return self.graph.constant(np.rint(values / scales).astype("int8")), self.graph.constant(
            scales.ravel()
        )

    def dense(self, name: str, x: Tensor) -> Tensor:
        weight, scales = self.matrix(f"{name}.weight", 1)
        # The product reads the codes themselves.
        return x @ (weight if scales is None else plait.dequantize(weight, scales)) + self.weight(
            f"{name}.bias"
        )

    def norm(self, name: str, x: Tensor) -> Tensor:
        scale, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return plait.layer_norm(x, scale=scale, bias=bias, epsilon=self.config["layer_norm_epsilon"])

    def remember(self, name: str, row: Tensor) -> Tensor:
        """A cache, `[heads, length, width]`, once `row` has been written at this position."""
        heads = self.config["n_head"]
        zeros = np.zeros((heads, self.length, self.config["n_embd"] // heads), "float32")
        cache = self.graph.variable(name, zeros, trainable=False)
        return cache.identity([row.move_to(cache.dynamic_slice(1, self.position, 1))])

    def attention(self, name: str, x: Tensor) -> Tensor:
        heads = self.config["n_head"]
        query, key, value = self.dense(f"{name}.c_attn", x).reshape([3 * heads, 1, -1]).chunk(3)
        keys, values = self.remember(f"{name}.keys", key), self.remember(f"{name}.values", value)
        mixed = plait.scaled_dot_product_attention(query, keys, values, key_length=self.position + 1)
        return self.dense(f"{name}.c_proj", mixed.reshape([1, -1]))

    def without_repeats(self, logits: Tensor) -> Tensor:
        """Bans each token that has followed the current one before, or greedy decoding would loop."""
        is_earlier = self.graph.iota([self.length - 1]) < self.position
        is_banned = is_earlier & (self.tokens[:-1] == self.tokens[self.position])
        return plait.scatter(logits, self.tokens[1:], plait.where(is_banned, -math.inf, 0.0), mode="add")

    def logits(self) -> Tensor:
        table, scales = self.matrix("wte.weight", 0)
        token = self.tokens[self.position]
        x = table[token] if scales is None else plait.dequantize(table[token], scales[token])
        x = x + self.weight("wpe.weight")[self.position]
        for layer in (f"h.{number}" for number in range(self.config["n_layer"])):
            x = x + self.attention(f"{layer}.attn", self.norm(f"{layer}.ln_1", x))
            hidden = self.dense(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x))
            x = x + self.dense(f"{layer}.mlp.c_proj", hidden.gelu(approximate=True))
        embeddings = table if scales is None else plait.dequantize(table, scales, axis=0)
        return (self.norm("ln_f", x) @ embeddings.transpose()).flatten()

    def compile(self, device: str) -> plait.Executable:
        best = self.without_repeats(self.logits()).argmax(0)
        following = self.tokens.dynamic_slice(0, self.position + 1, 1)
        token = plait.assign(following, plait.where(following < 0, best, following))
        # An output depends on the caches' writes, so they happen at once and in place, not after the run.
        return plait.compile([token], updates=[plait.assign(self.position, self.position + 1)], device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=512, help="how many to add")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--int8", action="store_true", help="quantise the weights of the matrix products")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(options.model, "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids
    decoder = Decoder(options.model, prompt, len(prompt) + options.tokens, options.int8)
    executable = decoder.compile(options.device)
    step = executable.bind()
    steps, start = decoder.length - 1, time.perf_counter()
    for _ in range(steps):
        step.run()
    milliseconds = (time.perf_counter() - start) / steps * 1000
    print(tokenizer.decode(decoder.tokens.value().numpy().tolist(), skip_special_tokens=False))
    print(f"{steps} steps, {executable.plan_count} plan, {milliseconds:.2f} ms a step", file=sys.stderr)


if __name__ == "__main__":
    main()
