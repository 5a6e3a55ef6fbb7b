import re

import numpy as np
import pytest
import scipy.special

import xtensor as xt
from examples.gpt2 import pretrained as gpt2_pretrained
from examples.language.commands import left_padded
from examples.language.generate import generate, sample
from examples.llama import pretrained
from examples.llama.__main__ import main

pytestmark = pytest.mark.long


@pytest.mark.torch
def test_logits_and_cached_generation_match_transformers(capsys):
    main(["check", "--model", "random", "--tokens", "8"])
    assert "8 of 8" in capsys.readouterr().out


def test_lora_learns_and_changes_only_the_attention(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("The fox jumps. The dog sleeps.\n" * 20)
    options = ["--model", "random", "--out", tmp_path / "run", "--steps", 30, "--length", 16, "--learning-rate", 0.02]
    main(["finetune", *map(str, [tmp_path / "text.txt", *options])])
    losses = xt.load_metadata(tmp_path / "run" / "checkpoint.safetensors")["losses"]
    assert losses[-1] < 0.7 * losses[0]
    before, after = (pretrained.published(pretrained.load(name)[0]) for name in ("random", str(tmp_path / "run")))
    assert [name for name in before if not xt.array_equal(before[name], after[name])] == [
        x for x in before if "self_attn" in x
    ]
    assert all("adapters" in name or "count" in name for name in xt.load(tmp_path / "run" / "checkpoint.safetensors"))


def test_top_p_keeps_the_likeliest_tokens_up_to_its_share():
    logits = xt.log(xt.asarray([[0.15, 0.5, 0.05, 0.3]] * 4000))
    shares = np.bincount(sample(logits, xt.random.key(0), 1.0, 4, 0.7), minlength=4) / 4000
    np.testing.assert_allclose(shares, [0, 0.625, 0, 0.375], atol=0.03)


@pytest.mark.parametrize("example", ["llama", "gpt2"])
def test_prompts_of_different_lengths_continue_as_they_do_alone(example):
    model, _ = (pretrained if example == "llama" else gpt2_pretrained).load("random")
    prompts = [np.random.default_rng(n).integers(256, size=(1, n)).astype(np.int32) for n in (9, 2)]
    ids, padding = left_padded(prompts)
    last = xt.jit(
        lambda ids, padding: model.states(ids, model.empty_caches(len(ids), 12), 0, padding=padding)[0][:, -1]
    )
    np.testing.assert_allclose(last(ids, padding), np.concatenate([last(x, None) for x in prompts]), atol=1e-5)
    options = {"capacity": 5, "temperature": 0, "top_k": 1}
    together = generate(model, ids, 5, xt.random.key(0), padding=padding, **options)[0]
    assert together[1].tolist() == generate(model, prompts[1], 5, xt.random.key(0), **options)[0][0].tolist()


def test_quantized_generation_and_perplexity(tmp_path, capsys):
    main(["generate", "One", "Another one", "--model", "random", "--quantize", "4", "--bfloat16", "--tokens", "3"])
    assert re.search(r"\nOne.*\nAnother one", capsys.readouterr().out, re.DOTALL)

    text = "The fox jumps. The dog sleeps...\n"
    (tmp_path / "text.txt").write_text(text)
    found = []
    for options in ([], ["--quantize", "8"]):
        main(["perplexity", str(tmp_path / "text.txt"), "--model", "random", "--length", "32", *options])
        found.append(float(re.search(r"perplexity ([\d.]+)", capsys.readouterr().out)[1]))
    model, tokenizer = pretrained.load("random")
    ids = np.array(tokenizer.encode(text))
    logs = scipy.special.log_softmax(np.asarray(xt.jit(model)(ids[None, :-1]))[0], axis=1)
    assert found[0] == pytest.approx(np.exp(-logs[np.arange(32), ids[1:]].mean()), rel=1e-4)
    assert found[1] != found[0] and found[1] == pytest.approx(found[0], rel=0.02)


@pytest.mark.parametrize("example", ["llama", "gpt2"])
def test_generation_compiles_once_for_a_bucket_of_prompts(example, lowered):
    model, _ = (pretrained if example == "llama" else gpt2_pretrained).load("random")
    key = xt.random.key(0)
    options = {"capacity": 4, "temperature": 1.0, "top_k": 50}
    prompts = [np.random.default_rng(n).integers(256, size=(2, n)).astype(np.int32) for n in (11, 9, 16)]
    tokens = generate(model, prompts[0], 4, key, **options)[0]
    lowered.clear()
    for prompt in prompts[1:]:
        generate(model, prompt, 4, key, **options)
    assert not lowered or xt.config.device.kind == "cuda"  # which pads with small programs of its own
    exact = xt.jit(generate.__wrapped__, static_argnames=list(options))
    assert tokens.tolist() == exact(model, prompts[0], 4, key, **options)[0].tolist()
