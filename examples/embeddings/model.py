"""A BERT sentence encoder, such as all-MiniLM-L6-v2. It is written for one shape, with no mask and no padding."""

import dataclasses

import xtensor as xt
from xtensor import Tensor, nn

from ..language.folders import CONFIG, locate, read_json, read_tokenizer, read_weights
from ..language.settings import Count, Number, Size, checked, require_choices
from ..language.tokenizer import Tokenizer, byte_tokenizer


@dataclasses.dataclass(frozen=True)
class Config:
    """The names are those of a published config.json."""

    vocab_size: Size = 30522
    max_position_embeddings: Size = 512
    hidden_size: Size = 384
    intermediate_size: Size = 1536
    num_hidden_layers: Count = 6
    num_attention_heads: Size = 12
    layer_norm_eps: Number = 1e-12


class Block(nn.Module):
    def __init__(self, config: Config, key: Tensor) -> None:
        keys = xt.random.split(key, 3)
        self.attention = nn.MultiHeadAttention(config.hidden_size, config.num_attention_heads, key=keys[0])
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size, key=keys[1])
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, key=keys[2])
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention_norm(x + self.attention(x))
        return self.norm(x + self.down(nn.gelu(self.up(x), approximate=False)))


class Encoder(nn.Module):
    def __init__(self, config: Config, key: Tensor) -> None:
        keys = xt.random.split(key, config.num_hidden_layers + 3)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size, key=keys[-1])
        self.positions = xt.random.normal(keys[-2], (config.max_position_embeddings, config.hidden_size))
        self.segments = xt.random.normal(keys[-3], (2, config.hidden_size))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.blocks = [Block(config, keys[n]) for n in range(config.num_hidden_layers)]

    def __call__(self, ids: Tensor) -> Tensor:
        """A unit vector for each row of `ids`, which has shape (batch, length)."""
        x = self.norm(self.tokens(ids) + self.segments[0] + self.positions[: ids.shape[1]])
        for block in self.blocks:
            x = block(x)
        pooled = x.mean(axis=1)
        return pooled / xt.linalg.vector_norm(pooled, axis=1, keepdims=True)


UNTRAINED = Config(vocab_size=257, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
FIXED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


def published(model: Encoder) -> dict[str, tuple[nn.Module, str]]:
    """For each published tensor, the module that has it and its attribute there."""
    places: dict[str, tuple[nn.Module, str]] = {
        "embeddings.word_embeddings.weight": (model.tokens, "weight"),
        "embeddings.position_embeddings.weight": (model, "positions"),
        "embeddings.token_type_embeddings.weight": (model, "segments"),
    }
    layers: dict[str, nn.Module] = {"embeddings.LayerNorm": model.norm}
    for n, block in enumerate(model.blocks):
        own = {
            "attention.self.query": block.attention.query,
            "attention.self.key": block.attention.key,
            "attention.self.value": block.attention.value,
            "attention.output.dense": block.attention.output,
            "attention.output.LayerNorm": block.attention_norm,
            "intermediate.dense": block.up,
            "output.dense": block.down,
            "output.LayerNorm": block.norm,
        }
        layers |= {f"encoder.layer.{n}.{name}": layer for name, layer in own.items()}
    for name, layer in layers.items():
        places[f"{name}.weight"] = layer, "scale" if isinstance(layer, nn.LayerNorm) else "weight"
        places[f"{name}.bias"] = layer, "bias"
    return places


def load_tokenizer(name: str) -> Tokenizer:
    return byte_tokenizer() if name == "random" else read_tokenizer(locate(name))


def load_encoder(name: str) -> Encoder:
    if name == "random":
        return Encoder(UNTRAINED, xt.random.key(0))
    folder = locate(name)
    given = read_json(folder / CONFIG)
    require_choices(given, FIXED, folder / CONFIG)
    config = checked(Config, given, folder / CONFIG)
    weights, weights_file = read_weights(folder)
    model = xt.eval_shape(lambda: Encoder(config, xt.random.key(0)))
    for key, (module, attribute) in published(model).items():
        weight = weights.get(key)
        if weight is not None and isinstance(module, nn.Linear):
            weight = weight.T  # PyTorch stores a matrix as (out, in)
        shape = getattr(module, attribute).shape
        if weight is None or weight.shape != shape:
            raise ValueError(f"{weights_file} has no {key!r} of the shape that {CONFIG} calls for.")
        setattr(module, attribute, xt.float32(weight))
    return model
