"""The example that serves a sentence encoder from an export."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

from examples.embeddings import serving
from examples.embeddings.model import load_encoder, load_tokenizer

pytestmark = pytest.mark.long


@pytest.mark.torch
def test_threads_get_the_vectors_of_transformers_from_one_file(tmp_path, monkeypatch, rng):
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = BertModel(BertConfig(vocab_size=257, **sizes)).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path)
    tokenizer = load_tokenizer("random")

    monkeypatch.setattr(serving, "BUCKETS", {"batch": (2,), "length": (4, 16)})
    serving.export(load_encoder(str(tmp_path)), tmp_path / "encoder.xtr")
    service = serving.Service(tmp_path / "encoder.xtr", tokenizer)
    requests = [["".join(rng.choice(list("abc"), n)) for n in (length, 3, 3, 3)] for length in (1, 4, 5, 11, 16, 40)]
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(service.embed, requests))

    for texts, vectors in zip(requests, answers):
        for text, vector in zip(texts, vectors, strict=True):
            kept = text if len(text) <= 16 else text[:15] + text[-1]
            pooled = theirs(torch.tensor([tokenizer.encode(kept)])).last_hidden_state.mean(1)
            np.testing.assert_allclose(vector, torch.nn.functional.normalize(pooled)[0], atol=1e-5)


def test_the_command_finds_a_line_that_equals_the_query(tmp_path):
    (tmp_path / "lines.txt").write_text("One two\r\n\r\nThree four\r\nNaïve five\r\n", "utf-8-sig")
    script = "import runpy; runpy.run_module('examples.embeddings', run_name='__main__')"
    options = ["--model", "random", "--text", tmp_path / "lines.txt", "--file", tmp_path / "encoder.xtr"]
    assert "\n1.000  Naïve five\n" in run_python(script, "Naïve five", *options).stdout
