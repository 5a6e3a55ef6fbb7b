"""Finds and reads model folders as Hugging Face lays them out."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def locate(name: str) -> Path:
    """A local folder, or the downloaded copy of a model on the Hub."""
    try:
        return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and Hugging Face did not supply it: {error}") from None


def read_json(file: Path) -> dict:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}") from None


def read_config(file: Path, kind: Any, fixed: dict[str, Any]) -> Any:
    """`fixed` has the choices that a config.json can make, and that the network makes for it."""
    given = read_json(file)
    for option, value in fixed.items():
        if given.get(option, value) != value:
            raise ValueError(f"{file} has {option}={given[option]!r}, but only {value!r} is supported.")
    return kind(**{field.name: given.get(field.name, field.default) for field in dataclasses.fields(kind)})
