"""Reads and writes Llama's model folders."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import xtensor as xt

from ..language.folders import FILES, locate, read_config, read_json
from ..language.tokenizer import Tokenizer, byte_tokenizer
from .model import Config, Llama

UNTRAINED = Config(
    257, 256, 64, 96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, eos_token_id=256
)
FIXED = {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True, "rope_scaling": None}


def published(model: Llama) -> dict[str, Any]:
    """The model's tensors by their published names."""
    tensors = {"model.embed_tokens.weight": model.tokens, "model.norm.weight": model.norm.scale}
    for n, block in enumerate(model.blocks):
        layers = {"input_layernorm": block.norm1.scale, "post_attention_layernorm": block.norm2.scale}
        layers |= {f"{'self_attn' if name in 'qkvo' else 'mlp'}.{name}_proj": x for name, x in block.matrices.items()}
        tensors |= {f"model.layers.{n}.{name}.weight": x for name, x in layers.items()}
    return tensors


def load(name: str) -> tuple[Llama, Tokenizer]:
    if name == "random":
        return Llama(UNTRAINED, xt.random.key(0)), byte_tokenizer()
    config_file, tokenizer_file, weights_file = map(locate(name).joinpath, FILES)
    config, rope = read_config(config_file, Config, FIXED), read_json(config_file).get("rope_parameters") or {}
    if rope.get("rope_type", "default") != "default":
        raise ValueError(f"{config_file} has rope_type={rope['rope_type']!r}, but only 'default' is supported.")
    config = dataclasses.replace(config, rope_theta=rope.get("rope_theta", config.rope_theta))
    model, weights = xt.eval_shape(lambda: Llama(config, xt.random.key(0))), xt.load(weights_file)
    loaded = {}
    for key, wanted in published(model).items():
        if key not in weights or weights[key].shape != wanted.shape:
            raise ValueError(
                f"{weights_file} has no {key!r} of shape {wanted.shape}, which {config_file.name} calls for."
            )
        loaded[id(wanted)] = xt.float32(weights.pop(key))
    if weights:
        raise ValueError(f"{weights_file} has {next(iter(weights))!r}, for which {config_file} has no place.")
    return xt.tree.map(lambda wanted: loaded[id(wanted)], model), Tokenizer(read_json(tokenizer_file))


def save(folder: Path, model: Llama, tokenizer: Tokenizer) -> None:
    """Writes a folder that `load` and the transformers library both read."""
    config_file, tokenizer_file, weights_file = (folder / file for file in FILES)
    xt.save(weights_file, published(model))
    config_file.write_text(json.dumps(FIXED | dataclasses.asdict(model.config), indent=2))
    tokenizer_file.write_text(json.dumps(tokenizer.description))
