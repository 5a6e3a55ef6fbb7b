"""Long attention and a language model's step for one token, beside PyTorch on the CPU. It downloads SmolLM2."""

from __future__ import annotations

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import xtensor as xt
from benchmarks.timing import median_times
from examples.language.folders import locate
from examples.language.generate import generate
from examples.llama import pretrained

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32


def show(name: str, times: np.ndarray) -> None:
    print(f"| {name} | {times[0] * 1e3:.1f} | {times[1] * 1e3:.1f} | {times[0] / times[1]:.2f} |", flush=True)


def attention(causal: bool) -> None:
    arrays = np.random.default_rng(0).standard_normal((3, 1, 8, 2048, 64), np.float32)
    ours, theirs = list(map(xt.asarray, arrays)), [torch.tensor(x, requires_grad=True) for x in arrays]
    gradient = xt.jit(xt.grad(lambda qkv: xt.sum(xt.nn.attention(*qkv, causal=causal) ** 2)))

    def by_torch() -> object:
        loss = (torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=causal) ** 2).sum()
        return torch.autograd.grad(loss, theirs)

    times = median_times([lambda: xt.block_until_ready(gradient(ours)), by_torch], turns=7, calls=1)
    show(f"The gradient of {'causal ' * causal}attention, 8 heads of 2048 by 64", times)


def token() -> None:
    model, prompt = xt.nn.cast(pretrained.load(MODEL)[0], xt.bfloat16), np.array([[504, 1573, 282, 260]], np.int32)
    theirs = AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.bfloat16)

    def by_xtensor() -> None:
        _, steps = generate(model, prompt, TOKENS, xt.random.key(0), capacity=TOKENS, temperature=0, top_k=1)
        assert int(steps) == TOKENS

    def by_torch() -> object:
        return theirs.generate(torch.tensor(prompt), min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)

    show("A token of SmolLM2-135M in bfloat16", median_times([by_xtensor, by_torch], turns=5, calls=1) / TOKENS)


if __name__ == "__main__":
    print("| Work | xtensor, ms | PyTorch, ms | Ratio |\n|---|---|---|---|")
    attention(causal=False)
    attention(causal=True)
    token()
