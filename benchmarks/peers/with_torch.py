from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.peers import Peer, Trainer


class Torch(Peer):
    np = torch
    relu = staticmethod(functional.relu)

    def __init__(self, device: str, compiles: bool) -> None:
        self.device, self.compiles = device, compiles

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else None, device=self.device)

    def to_numpy(self, x: torch.Tensor) -> np.ndarray:
        return x.detach().double().cpu().numpy()

    def wait(self, result: Any) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def compiled(self, function: Callable) -> Callable | None:
        return torch.compile(function, mode="reduce-overhead") if self.compiles else None

    def gradient(self, function: Callable) -> Callable:
        def gradient(x: torch.Tensor) -> torch.Tensor:
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x), x)[0]

        return gradient

    def trainer(self, loss: Callable, params: dict[str, np.ndarray], batch: tuple, rate: float) -> Trainer:
        return _Trainer(self, self.compiled(loss) or loss, params, batch, rate)

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weight.T, bias)

    def cast(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        return x.to(getattr(torch, dtype))

    def embed(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return functional.embedding(ids, table)

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        return functional.gelu(x, approximate="tanh")

    def layer_norm(self, x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], scale, bias)

    def cross_entropy(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def conv_block(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """The permutations are views, which put the convolution in its channels-last form."""
        x = functional.conv2d(x.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1), bias, padding=1)
        return functional.max_pool2d(functional.relu(x), 2).permute(0, 2, 3, 1)

    def lstm(self, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        input_weight, hidden_weight, bias = weights
        zeros = x.new_zeros(1, x.shape[0], hidden_weight.shape[0])
        flat = [input_weight.T.contiguous(), hidden_weight.T.contiguous(), bias, torch.zeros_like(bias)]
        return torch.lstm(x, (zeros, zeros), flat, True, 1, 0.0, True, False, True)[0]

    def argmax(self, x: torch.Tensor) -> torch.Tensor:
        return torch.argmax(x, -1)

    def sort(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sort(x).values

    def cumulative_sum(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cumsum(x, 0)


class _Trainer(Trainer):
    def __init__(self, peer: Torch, loss: Callable, params: dict, batch: tuple, rate: float) -> None:
        self.loss = loss
        self.params = {name: peer.tensor(array).requires_grad_() for name, array in params.items()}
        self.batch = [peer.tensor(array) for array in batch]
        self.optimizer = torch.optim.SGD(self.params.values(), lr=rate, fused=True)

    def step(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(self.params, *self.batch)
        loss.backward()
        self.optimizer.step()
        return loss


def make(device: str, compiles: bool) -> Torch:
    if device == "cuda":  # TF32 and autotuned convolutions, as JAX has by default
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    return Torch(device, compiles)
