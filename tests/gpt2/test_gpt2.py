import codecs
import json
import shutil
import signal

import numpy as np
import pytest
from support import assert_bits, run_python

import xtensor as xt
from examples.gpt2 import pretrained
from examples.gpt2.__main__ import main
from examples.gpt2.model import GPT2, Config
from examples.language import finetune
from examples.language.generate import generate
from examples.language.tokenizer import byte_tokenizer

pytestmark = pytest.mark.long

TEXT = "The naïve fox — quick, brown — jumps.\nThe dog sleeps.\n" * 8
IDS = np.array([[5, 200, 17, 17, 3], [9, 8, 7, 6, 5]], np.int32)
SHAPE = {"vocab_size": 257, "n_positions": 24, "n_embd": 8, "n_head": 2, "eos_token_id": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of one block, with weights large enough that each token depends on its context, and a text."""
    folder, rng = tmp_path_factory.mktemp("tiny"), np.random.default_rng(0)
    model = xt.eval_shape(lambda: GPT2(Config(**SHAPE, n_layer=1, attn_pdrop=0, resid_pdrop=0), xt.random.key(0)))
    model = xt.tree.map(lambda x: rng.normal(0, 0.7, x.shape).astype(np.float32), model)
    pretrained.save(folder, model, byte_tokenizer())
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return folder


def tuning(folder, out, *more):
    options = ["--model", folder, "--out", out, "--steps", 12, "--batch", 4, "--length", 8, "--learning-rate", 0.05]
    return ["finetune", *map(str, [folder / "text.txt", *options, *more])]


@pytest.fixture(scope="module")
def tuned(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    main(tuning(folder, out))
    return out


def losses_in(out):
    return xt.load_metadata(out / "checkpoint.safetensors")["losses"]


@pytest.mark.torch
def test_logits_equal_those_of_transformers_in_both_directions(tmp_path):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    theirs = GPT2LMHeadModel(GPT2Config(**SHAPE, n_layer=2, bos_token_id=256)).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps(byte_tokenizer().description))
    model, tokenizer = pretrained.load(str(tmp_path))
    expected = theirs(torch.tensor(IDS)).logits
    np.testing.assert_allclose(np.asarray(xt.jit(GPT2.__call__)(model, IDS)), expected, atol=1e-5)
    (tmp_path / "model.safetensors").unlink()
    pretrained.save(tmp_path, model, tokenizer)
    assert torch.equal(GPT2LMHeadModel.from_pretrained(tmp_path)(torch.tensor(IDS)).logits, expected)


def test_each_byte_is_a_token():
    text, tokenizer = "".join(map(chr, range(0x900))) + "\U0001f642", byte_tokenizer()
    assert len(tokenizer.encode(text)) == len(text.encode())
    assert tokenizer.decode(tokenizer.encode(text + "<|endoftext|>")) == text


def test_cached_generation_equals_rereading_the_whole_text(folder):
    model, _ = pretrained.load(str(folder))
    key = xt.random.key(1)
    tokens, steps = generate(model, IDS, 10, key, capacity=12, temperature=1.5, top_k=20)
    tokens = np.asarray(tokens)
    assert int(steps) == 10 and (tokens[:, 10:] == 256).all() and len(set(tokens.ravel())) > 8
    logits = np.asarray(xt.jit(GPT2.__call__)(model, np.hstack([IDS, tokens])))[:, 4:]
    for step in range(10):
        best = np.argsort(-logits[:, step])[:, :20]
        noise = np.asarray(xt.random.gumbel(xt.random.fold_in(key, step), (2, 20)))
        picks = np.argmax(np.take_along_axis(logits[:, step], best, 1) / 1.5 + noise, axis=1)
        assert tokens[:, step].tolist() == best[[0, 1], picks].tolist()

    model.norm.scale, model.norm.bias = xt.zeros(8), xt.ones(8)
    model.tokens = model.tokens.at[256].set(9.0)  # the end of the text is now certain
    assert int(generate(model, IDS, 10, key, capacity=12, temperature=1.5, top_k=20)[1]) == 1


def test_fine_tuning_learns_and_its_folder_is_a_model(tuned, capsys):
    losses = losses_in(tuned)
    assert len(losses) == 12 and losses[-1] < losses[0] - 1
    assert (tuned / "loss.png").read_bytes().startswith(b"\x89PNG")
    main(["generate", "The é", "--model", str(tuned), "--tokens", "4", "--temperature", "0", "--bfloat16"])
    output = capsys.readouterr().out
    assert "\nThe é" in output and "4 steps" in output


def test_an_interrupted_run_resumes_bit_for_bit(folder, tuned, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped after step 6"):
        patch.setattr(finetune, "plot", lambda losses, _: len(losses) == 5 and signal.raise_signal(signal.SIGINT))
        main(tuning(folder, tmp_path, "--save-every", 5))
    assert len(losses_in(tmp_path)) == 6
    main(tuning(folder, tmp_path))
    for name in ("checkpoint.safetensors", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (tuned / name).read_bytes()


def test_a_mesh_continues_a_run_of_one_device(folder, tuned, tmp_path):
    main(tuning(folder, tmp_path, "--steps", 6))
    script = "from examples.gpt2.__main__ import main; main()"
    result = run_python(
        script, *tuning(folder, tmp_path, "--mesh", "data=2,model=2"), XT_CPU_DEVICES="4", XT_DEVICE="cpu"
    )
    assert "Mesh" in result.stdout and "resuming after step 6" in result.stdout
    np.testing.assert_allclose(losses_in(tmp_path), losses_in(tuned), rtol=1e-4)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_as_people_save_them(tmp_path, newline):
    text, path = TEXT.replace("\n", newline), tmp_path / "text.txt"
    spellings = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")]
    for data in [
        *spellings,
        codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        text.strip().replace("ï", "i\u0308").encode(),
    ]:
        path.write_bytes(data)
        assert finetune.read_text(path, None) == TEXT
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(ValueError, match="--encoding"):
        finetune.read_text(path, None)
    assert finetune.read_text(path, "cp1252") == TEXT


@pytest.mark.parametrize(("edit", "words"), [("fewer", "has no place"), ("broken", "config.json is not a JSON")])
def test_a_config_that_does_not_fit_is_named(folder, tmp_path, edit, words):
    config = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    given = json.loads(config.read_text())
    config.write_text(json.dumps(given | {"n_layer": given["n_layer"] - 1})[: -1 if edit == "broken" else None])
    with pytest.raises(SystemExit, match=words):
        main(["generate", "--model", str(config.parent)])


def test_mistakes_are_explained_and_overwrite_nothing(folder, tuned, tmp_path):
    before = {path: path.read_bytes() for path in [*folder.iterdir(), *tuned.iterdir()]}
    (tmp_path / "text.txt").write_text("Short.")
    for argv, words in [
        (tuning(folder, tuned, "--batch", 2), "batch=4, not 2"),
        (tuning(folder, folder), "would be overwritten"),
        (tuning(folder, tmp_path, "--length", 25), "at most 24"),
        (tuning(tmp_path, tmp_path, "--model", folder), "too few"),
        (["generate", "x", "--model", str(folder), "--tokens", "24"], "exceed"),
        (["generate", "--model", str(tmp_path)], "config.json"),
        (["generate", "--model", str(tmp_path / "absent")], "not a folder"),
    ]:
        with pytest.raises(SystemExit, match=words):
            main(argv)
    assert before == {path: path.read_bytes() for path in before}


def test_reproducible_logits_are_the_same_from_a_cache_and_in_any_batch(folder):
    model, _ = pretrained.load(str(folder))

    @xt.jit(reproducible=True)
    def token_by_token(ids):
        def step(caches, position):
            states, caches = model.states(ids[:, position, None], caches, position)
            return caches, model.logits(states[:, 0])

        return xt.scan(step, model.empty_caches(1, 20), xt.arange(5))[1][:, 0]

    assert_bits(token_by_token(IDS[1:]), xt.jit(GPT2.__call__, reproducible=True)(model, IDS)[1])


def test_a_reproducible_run_that_resumes_on_a_mesh_ends_in_the_same_weights(folder, tmp_path):
    main(tuning(folder, tmp_path / "whole", "--reproducible", "--steps", 4))
    main(tuning(folder, tmp_path / "moved", "--reproducible", "--steps", 2))
    with pytest.raises(SystemExit, match="has reproducible=True"):
        main(tuning(folder, tmp_path / "moved", "--steps", 4))
    main(tuning(folder, tmp_path / "moved", "--reproducible", "--steps", 4, "--mesh", "data=2,model=2"))
    whole, moved = (xt.load(tmp_path / name / "model.safetensors") for name in ("whole", "moved"))
    assert xt.testing.digest(whole) == xt.testing.digest(moved)
