"""Trains a small transformer to predict the next byte of a text, and then lets it write.

The default text is the licences that Debian's package base-files installs. One step is one run: the windows
of text are drawn on the device, so nothing is fed.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np

import plait
from plait import Tensor, nn, optim

LICENCES = Path("/usr/share/common-licenses")
CONTEXT = 64


class Block(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__("block")
        self.norms = nn.RmsNorm(), nn.RmsNorm()
        self.attention = nn.Attention(width, heads, causal=True)
        self.up, self.down = nn.Dense(4 * width, name="up"), nn.Dense(width, name="down")

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x))
        change: Tensor = self.down(self.up(self.norms[1](x)).gelu())
        return x + change


class Transformer(nn.Layer):
    """From `[batch, CONTEXT]` bytes to the logits of the byte after each."""

    def __init__(self, width: int = 96, heads: int = 4, depth: int = 2) -> None:
        super().__init__("transformer")
        self.width = width
        self.embedding = nn.Embedding(256, width)
        self.blocks = [Block(width, heads) for _ in range(depth)]
        self.norm, self.head = nn.RmsNorm(), nn.Dense(256, name="head")

    def forward(self, tokens: Tensor) -> Tensor:
        places = plait.ArrayDescriptor(plait.f32, [CONTEXT, self.width])
        x = self.embedding(tokens) + self.parameter("positions", places, nn.normal(0, 1))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        """Each window is one byte longer than the context."""
        return plait.softmax_cross_entropy(self(windows[:, :-1]), windows[:, 1:]).mean()


def read_text(path: Path) -> np.ndarray:
    """A file, or the files of a folder, with each run of white space as one space."""
    files = sorted(file for file in path.iterdir() if not file.is_symlink()) if path.is_dir() else [path]
    words = b" ".join(file.read_bytes() for file in files).split()
    return np.frombuffer(b" ".join(words), np.uint8).astype(np.int64)


def random_windows(graph: plait.Graph, text: np.ndarray, count: int) -> Tensor:
    state = plait.random_state(graph)
    starts = plait.random_uniform(state, [count, 1], high=len(text) - CONTEXT, dtype=plait.i64)
    return plait.gather(graph.constant(text), starts + graph.iota([CONTEXT + 1]))


def make_optimizer() -> optim.Adam:
    return optim.Adam(learning_rate=1e-2, weight_decay=0.1, decoupled_weight_decay=True, max_gradient_norm=1)


def write(model: Transformer, graph: plait.Graph, prompt: np.ndarray, length: int, device: str) -> str:
    """Samples by adding Gumbel noise to the logits, and keeps the latest bytes in a variable."""
    recent = graph.variable("recent", prompt[None])
    noise = -plait.log(-plait.log(plait.random_uniform(plait.random_state(graph), [1, 256])))
    chosen = (model(recent)[:, -1] / 0.6 + noise).argmax(-1, keep_dims=True)
    shift = plait.assign(recent, plait.concat([recent[:, 1:], chosen], 1))
    step = plait.compile([chosen], updates=[shift], device=device)
    return bytes(step.run({})[0].numpy().item() for _ in range(length)).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=LICENCES, help="a file, or a folder of files")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if not options.text.exists() or len(text := read_text(options.text)) <= 10 * (CONTEXT + 1):
        parser.error(f"{options.text} must hold more than {10 * (CONTEXT + 1)} bytes of text")
    known, held_out = np.split(text, [len(text) * 9 // 10])
    checks = held_out[: len(held_out) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)[:512]

    graph, model, adam = plait.Graph(), Transformer(), make_optimizer()
    loss = model.loss(random_windows(graph, known, 16))
    train = plait.compile([loss], updates=adam.minimize(loss), device=options.device)
    evaluate = plait.compile([model.loss(graph.constant(checks))], device=options.device)

    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        adam.set_learning_rate(1e-2 * min(step / 20, 1 - (step - 1) / options.steps))
        train.run({})
        if step % 100 == 0 or step == options.steps:
            bits = evaluate.run({})[0].numpy() / math.log(2)
            print(
                f"step {step}: {bits:.2f} bits a byte on held-out text, {time.perf_counter() - start:.1f} s"
            )
    print(write(model, graph, held_out[:CONTEXT], 300, options.device))


if __name__ == "__main__":
    main()
