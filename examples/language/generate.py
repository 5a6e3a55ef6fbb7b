"""Samples text in one compiled loop, with a key-value cache."""

from typing import Any

import xtensor as xt
from xtensor import Tensor

from .settings import end_tokens


def sample(logits: Tensor, key: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature == 0:
        return xt.argmax(logits, axis=-1)
    best, ids = xt.top_k(logits, min(top_k, logits.shape[-1]))
    best = (best - best[:, :1]) / temperature
    if top_p < 1:  # a token stays if the likelier ones have less than that share
        shares = xt.nn.softmax(best)
        best = xt.where(xt.cumsum(shares, axis=-1) - shares <= top_p, best, -xt.inf)
    choice = xt.random.categorical(key, best)
    return xt.take_along_axis(ids, choice[:, None], axis=-1)[:, 0]


@xt.jit(static_argnames=("capacity", "temperature", "top_k", "top_p"), varying={"prompts": (None, "length")})
def generate(
    model: Any,
    prompts: Tensor,
    count: Any,
    key: Tensor,
    *,
    capacity: int,
    temperature: float,
    top_k: int,
    top_p: float = 1.0,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Up to `count` tokens after each prompt, and how many steps ran. End-of-text pads each row to `capacity`.

    `padding` says how many tokens of each row of `prompts` come before its prompt. One program serves each bucket of
    lengths.
    """
    batch, length = prompts.shape
    ends = end_tokens(model.config)
    end = ends[0]

    def advance(step: Any, ids: Tensor, start: Any, caches: Any, tokens: Tensor, ended: Tensor) -> Any:
        states, caches = model.states(ids, caches, start, padding=padding)
        drawn = sample(model.logits(states[:, -1]), xt.random.fold_in(key, step), temperature, top_k, top_p)
        drawn = xt.where(ended, end, drawn)
        return step + 1, caches, tokens.at[:, step].set(drawn), xt.isin(drawn, xt.asarray(ends))

    def body(carry: Any) -> Any:
        step, caches, tokens, ended = carry
        return advance(step, tokens[:, step - 1, None], length + step - 1, caches, tokens, ended)

    caches, tokens = model.empty_caches(batch, length + capacity), xt.full((batch, capacity), end, int)
    carry = advance(xt.int32(0), prompts, 0, caches, tokens, xt.zeros(batch, bool))
    steps, _, tokens, _ = xt.while_loop(lambda carry: (carry[0] < count) & ~xt.all(carry[3]), body, carry)
    return tokens, steps
