"""The files of a Hugging Face checkpoint, by its name on the Hub or from a folder."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

Source = str | os.PathLike[str]


def require(module: str) -> ModuleType:
    """Imports a package of the `demo` extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"jaxdecode.demo needs {error.name}: pip install 'jaxdecode[demo]'"
        ) from error


def find(source: Source, filename: str) -> Path | None:
    """The file's path, downloaded if need be, or None if the checkpoint has no such file."""
    if os.path.isdir(source):
        path = Path(source, filename)
        return path if path.is_file() else None
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(os.fspath(source), filename))
    except errors.EntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise FileNotFoundError(
            f"{source} is neither a folder nor a model that Hugging Face serves: {reason}"
        ) from error


def fetch(source: Source, filename: str) -> Path:
    """The path of a file that must be there."""
    if path := find(source, filename):
        return path
    where = "the folder" if os.path.isdir(source) else "the local cache or on Hugging Face for"
    raise FileNotFoundError(f"found no {filename} in {where} {source}")


def read_json(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file. An absent file is an empty object."""
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


class Tensors:
    """A checkpoint's safetensors, in one file or in shards, read one tensor at a time."""

    def __init__(self, source: Source) -> None:
        safetensors = require("safetensors")
        index = {}
        if not find(source, "model.safetensors"):
            index = read_json(find(source, "model.safetensors.index.json")).get("weight_map", {})
        self._files: dict[str, Any] = {}
        for filename in sorted(set(index.values())) or ["model.safetensors"]:
            path = fetch(source, filename)
            try:
                file = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor {name}")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"config.json gives {name} the shape {shape}, got {tensor.shape}")
        return tensor
