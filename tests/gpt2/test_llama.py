import numpy as np
import pytest

import xtensor as xt
from examples.language.generate import sample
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
