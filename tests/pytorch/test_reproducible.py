"""One digest for a PyTorch training loop, and nothing outside the graphs that could spoil it in silence."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT
from torch import nn
from torch.nn import functional as F

import xtensor as xt
from examples.reproducible_torch import train

pytestmark = pytest.mark.torch

# The page's own example asserts this digest.
(DIGEST,) = re.findall(r'xt\.torch\.digest\(model\)\.startswith\("(\w{16})"\)', (ROOT / "docs/pytorch.md").read_text())


def compiled(f, **options):
    return torch.compile(f, backend="xtensor", options=options, fullgraph=True)


@pytest.mark.parametrize(("capability", "cores"), [("default", 2), ("avx2", 1)])
def test_training_has_one_digest_on_each_instruction_set_and_number_of_threads(capability, cores):
    """The example in the docs covers this machine's own instruction set."""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability, "OMP_NUM_THREADS": str(cores)}
    chosen = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "-c", chosen, sys.executable, ROOT / "examples/reproducible_torch.py"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.split()[-1].startswith(DIGEST)


@pytest.mark.cuda_compile
def test_training_has_that_digest_with_its_graphs_on_the_simulator(monkeypatch):
    from xtensor._sides.simulated import SimulatedSide

    simulated = []
    run = SimulatedSide.run
    monkeypatch.setattr(SimulatedSide, "run", lambda *args: simulated.append(1) or run(*args))
    assert train("cuda-sim").startswith(DIGEST)
    assert len(simulated) >= 3 * 4  # two passes and an update, in each step


@pytest.mark.gpu
def test_training_has_that_digest_on_a_gpu():
    assert train("cuda").startswith(DIGEST)


def test_seeded_weights_have_pytorchs_distributions_and_follow_the_seed():
    def build(seed):
        with xt.torch.seeded(seed):
            model = nn.Sequential(nn.Linear(100, 200), nn.Embedding(200, 100), nn.LayerNorm(100))
            truncated = nn.init.trunc_normal_(torch.empty(20000), std=0.5, a=-1, b=1)
            data = torch.randn(20000, generator=torch.Generator().manual_seed(5)) * 2 + 1
        return model, truncated, data

    model, truncated, data = build(0)
    assert 0.099 < model[0].weight.abs().max() <= 0.1 and abs(model[0].weight.std() - 0.1 / 3**0.5) < 1e-3
    assert abs(model[1].weight.std() - 1) < 0.02 and model[2].weight.eq(1).all()
    assert truncated.abs().max() <= 1 and abs(truncated.std() - 0.44) < 0.01
    assert abs(data.mean() - 1) < 0.05 and abs(data.std() - 2) < 0.05
    assert all(p.requires_grad and p.is_leaf for p in model.parameters())
    again, other = build(0), build(1)
    assert xt.torch.digest(again[0]) == xt.torch.digest(model) != xt.torch.digest(other[0])
    assert torch.equal(other[2], data)  # it has a generator of its own


def test_under_seeded_xtensor_does_the_arithmetic():
    x = torch.tensor([1e30, 1.0, -1e30])
    total = torch.empty(0)
    with xt.torch.seeded(0):
        assert x.sum() == 1
        assert torch.sum(x, 0, out=total) is total
        with pytest.raises(xt.XtensorError, match="reproducible"):
            nn.init.orthogonal_(torch.empty(3, 3))
    assert total == 1 and x.sum() == 0


@pytest.mark.parametrize(
    "rounding",
    [
        lambda x: x * 0.1,
        lambda x: x.sum(),
        lambda x: x.add_(x, alpha=0.1),
        lambda x: x.bfloat16(),
        lambda x: torch.randn(2),
        lambda x: x.long() / 3,
        lambda x: torch.multinomial(x, 1),
        lambda x: x.index_put_((torch.tensor([0, 0]),), x, accumulate=True),
    ],
)
def test_strict_names_the_line_that_pytorch_would_round(rounding):
    x = torch.tensor([0.1, 0.2])
    with xt.torch.strict(), pytest.raises(xt.NotReproducibleError) as caught:
        rounding(x)
    assert (caught.value.filename, caught.value.lineno) == (__file__, rounding.__code__.co_firstlineno)
    assert x.tolist() == torch.tensor([0.1, 0.2]).tolist()


def test_strict_allows_what_is_exact_and_makes_graphs_reproducible():
    w = torch.ones((), requires_grad=True)
    x = torch.tensor([1e30, 1.0, -1e30])
    total = compiled(lambda w, x: (w * x).sum())
    with xt.torch.strict():
        for _ in range(2):
            batch = torch.stack([x, x.flip(0)])[torch.randperm(2)].double().float()
            total(w, batch).backward()
        assert (batch.argmax(1) == 0).float().tolist() in ([0, 1], [1, 0])
    assert w.grad == 4


def test_strict_finds_an_optimizer_that_is_not_compiled_and_code_after_a_graph_break(line_of):
    w = nn.Parameter(torch.ones(2))
    w.grad = torch.ones(2)
    with xt.torch.strict(), pytest.raises(xt.NotReproducibleError, match=r"\.step\(\)"):
        torch.optim.SGD([w], 0.1).step()
    assert w.tolist() == [1, 1]

    @torch.compiler.disable
    def left_to_pytorch(x):
        return x.exp()

    f = torch.compile(lambda x: left_to_pytorch(x + 1) * 2, backend="xtensor")
    with xt.torch.strict(), pytest.raises(xt.NotReproducibleError, match=r"aten\.exp") as caught:
        f(w)
    assert caught.value.lineno == line_of(left_to_pytorch.__wrapped__, "exp")


def test_logits_depend_on_neither_the_batch_nor_the_padding():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = nn.Linear(64, 3 * 64)
            self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 300), nn.GELU(), nn.Linear(300, 40))

        def forward(self, x, mask):
            q, k, v = self.projection(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
            return self.head(x + mixed.transpose(1, 2).flatten(2))

    model = torch.compile(Decoder(), backend="xtensor", options={"reproducible": True}, dynamic=False)
    x = torch.randn(5, 33, 64)
    mask = torch.ones(5, 33, dtype=torch.bool)
    mask[2, :4] = mask[2, 21:] = False
    with torch.no_grad():
        assert torch.equal(model(x, mask)[2, 4:21], model(x[2:3, 4:21], mask[2:3, 4:21])[0])


def test_a_digest_covers_every_bit_of_a_model_and_its_optimizer():
    model = nn.Linear(2, 2).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2).bfloat16()).sum().backward()
    optimizer.step()
    before = xt.torch.digest(model), xt.torch.digest(optimizer)
    model.bias.data.view(torch.int16)[0] ^= 1
    optimizer.state[model.bias]["exp_avg_sq"].view(torch.int16)[0] ^= 1
    assert xt.torch.digest(model) != before[0] and xt.torch.digest(optimizer) != before[1]
    assert xt.torch.digest([torch.ones(2)]) == xt.testing.digest([xt.ones(2)])
