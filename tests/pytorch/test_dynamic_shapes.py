"""An unchanged model with dynamic shapes compiles once for each bucket."""

import copy

import pytest
import torch
import transformers

import xtensor as xt
from xtensor._transforms.varying import resizing

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def nan_in_the_padding(monkeypatch):
    blank = resizing.blank
    monkeypatch.setattr(
        resizing, "blank", lambda shape, dtype: blank(shape, dtype) + (float("nan") if dtype.kind == "f" else False)
    )


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    # The first call would set the problem type, and Dynamo would trace again.
    config = transformers.BertConfig(vocab_size=50, problem_type="single_label_classification", **no_dropout, **sizes)

    def loss(model, batch, length):
        ids = torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(length))
        mask = (torch.arange(length) < torch.arange(length - batch + 1, length + 1)[:, None]).long()
        return model(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2).loss

    return transformers.BertForSequenceClassification(config), loss


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=1, use_cache=False, **sizes)

    def loss(model, batch, length):
        ids = torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(length))
        return model(input_ids=ids, labels=ids).loss

    return transformers.LlamaForCausalLM(config), loss


def convolutions():
    nn = torch.nn
    layers = (
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, 2, 1),
        nn.AvgPool2d(3, 2, 1),
    )
    head = nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)

    def loss(model, batch, length):
        return (
            model(torch.randn(batch, 2, length, length + 1, generator=torch.Generator().manual_seed(length)))
            .square()
            .mean()
        )

    return nn.Sequential(*layers, *head), loss


@pytest.mark.parametrize("build", [bert, llama, convolutions])
def test_training_compiles_once_for_a_bucket(build, lowered):
    model, loss = build()
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend="xtensor", dynamic=True, options={"buckets": (4, 32)})
    for step, sizes in enumerate([(3, 19), (4, 22), (2, 31), (3, 17)]):
        found, expected = loss(compiled, *sizes), loss(twin, *sizes)
        gradients = [
            torch.autograd.grad(each, list(own.parameters())) for each, own in ((found, model), (expected, twin))
        ]
        torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-3, atol=1e-5)
        assert bool(lowered) == (step == 0), sizes
        lowered.clear()


def test_an_input_that_is_copied_shares_the_program_of_one_that_is_borrowed(lowered):
    compiled = torch.compile(lambda x: x.softmax(0), backend="xtensor", dynamic=True)
    memory = torch.randn(64).numpy()
    for misalignment, length in enumerate((20, 21)):
        x = torch.from_numpy(memory[misalignment : misalignment + length])
        torch.testing.assert_close(compiled(x), x.softmax(0))
    assert len(lowered) == 1


def test_reproducible_mode_gives_the_bits_of_exact_shapes():
    def function(x):
        return torch.nn.functional.dropout(x.softmax(0), 0.5).cumsum(1)[1:] / x.shape[1]

    x = torch.randn(5, 7)
    digests = []
    for options in ({}, {"buckets": False}):
        torch.manual_seed(1)
        compiled = torch.compile(function, backend="xtensor", dynamic=True, options={"reproducible": True, **options})
        digests.append(xt.torch.digest(compiled(x)))
        torch.compiler.reset()
    assert digests[0] == digests[1]


def test_an_op_without_a_rule_warns_once_it_has_compiled_twice():
    compiled = torch.compile(lambda x: torch.fft.rfft(x), backend="xtensor", dynamic=True)
    compiled(torch.ones(5))
    with pytest.warns(xt.RecompileWarning, match="(?s)each exact size.*torch.fft.rfft"):
        torch.testing.assert_close(compiled(torch.ones(7)), torch.fft.rfft(torch.ones(7)))


@pytest.mark.parametrize("buckets", [8, (0,), "all"])
def test_bad_buckets(buckets):
    with pytest.raises(Exception, match="buckets"):
        torch.compile(torch.sin, backend="xtensor", options={"buckets": buckets})(torch.ones(2))


def test_an_exported_program_with_a_dynamic_length(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softmax(0))
    program = torch.export.export(model, (torch.ones(5, 3),), dynamic_shapes=({0: torch.export.Dim("rows", max=12)},))
    xt.export(program, path=tmp_path / "f.xtr", devices="cpu", varying={0: "rows"}, buckets=(16,))
    loaded = xt.load_program(tmp_path / "f.xtr")
    for rows in (2, 7, 12):
        x = torch.randn(rows, 3)
        xt.testing.assert_close(loaded(x), model(x).detach())
    with pytest.raises(xt.ShapeError, match="does not take the sizes"):
        loaded(torch.ones(13, 3))
