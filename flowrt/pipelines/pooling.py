"""From a vector for each token to one for the row, by sentence-transformers' `modules.json`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.pipelines.folder import ModelFolder, setting
from flowrt_kernels.dtypes import Array
from flowrt_kernels.interrupts import import_whole

_MAX_WEIGHTS_BYTES = 2**30
# Each mode's flag in older files, in the order in which their vectors are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def pooling_modes(given: Any) -> list[str]:
    modes = list(given) if isinstance(given, list | tuple) else [given]
    if not modes or not all(isinstance(mode, str) and mode in _FLAGS for mode in modes):
        raise InvalidArgument(f"pooling must be one or more of {', '.join(_FLAGS)}; got {given!r}")
    return modes


def pool(modes: Sequence[str], states: Array, starts: Array, stops: Array) -> Array:
    """`states` is [rows, tokens, size]. Each row counts its tokens from its start to its stop."""
    rows, places = np.arange(len(states)), np.arange(states.shape[1])
    mask = (places >= starts[:, None]) & (places < stops[:, None])
    vectors = []
    for mode in modes:
        if mode in ("cls", "lasttoken"):
            vectors.append(states[rows, starts if mode == "cls" else stops - 1])
        elif mode == "max":
            vectors.append(states.max(1, where=mask[..., None], initial=-np.inf))
        else:
            weights = (mask * (places + 1) if mode == "weightedmean" else mask).astype(np.float32)
            total = weights.sum(1, keepdims=True)
            weights /= np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
            # Unlike matmul, einsum wakes no BLAS threads to compete with the kernels' own.
            vectors.append(np.einsum("rt,rts->rs", weights, states))
    return np.concatenate(vectors, axis=1)


def unit_length(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled


def sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    result: Array = powers / powers.sum(-1, keepdims=True)
    return result


ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


def activation_named(name: Any) -> str:
    """A key of `ACTIVATIONS`, also from a class's name, such as `torch.nn.Identity`."""
    key = str(name).rpartition(".")[2].lower().replace("identity", "none")
    if key not in ACTIVATIONS:
        raise InvalidArgument(f"activation must be one of {', '.join(ACTIVATIONS)}; got {name!r}")
    return key


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array
    activation: str

    @staticmethod
    def read(folder: ModelFolder, path: str) -> Dense:
        name, config = f"{path}/model.safetensors", folder.json(f"{path}/config.json")
        if (content := folder.read(name, _MAX_WEIGHTS_BYTES)) is None:
            raise NoSuchFile(f"the Dense module needs {folder.where(name)}, which is missing")
        try:
            tensors = import_whole("safetensors.numpy").load(content)
            weight = tensors["linear.weight"].astype(np.float32)
        except Exception as error:  # SafetensorError derives from nothing narrower.
            raise InvalidArgument(f"cannot load {folder.where(name)}: {error!r}") from error
        bias = tensors.get("linear.bias", np.zeros(len(weight))).astype(np.float32)
        return Dense(weight, bias, activation_named(config.get("activation_function", "tanh")))

    def __call__(self, vectors: Array) -> Array:
        if vectors.shape[1:] != self.weight.shape[1:]:
            raise InvalidArgument(
                f"the Dense module takes {self.weight.shape[-1]} values, "
                f"and the pooling gives {vectors.shape[1]}"
            )
        return ACTIVATIONS[self.activation](vectors @ self.weight.T + self.bias)


class Modules:
    """The steps that a sentence-transformers folder lists after its Transformer."""

    def __init__(self, folder: ModelFolder) -> None:
        listed = folder.json("modules.json", list)
        if not all(isinstance(module, dict) for module in listed):
            raise InvalidArgument(f"{folder.where('modules.json')} must hold a list of objects")
        # The classes have moved between packages, so only their last names are matched.
        self._steps = [(str(m.get("type")).rpartition(".")[2], str(m.get("path"))) for m in listed]
        self.is_listed = bool(listed)
        self.normalizes = self.is_listed and self._steps[-1][0] == "Normalize"
        file = f"{dict(self._steps).get('Pooling', '1_Pooling')}/config.json"
        config = folder.json(file)
        flagged = [mode for mode, flag in _FLAGS.items() if setting(config, flag, bool, file)]
        modes = config.get("pooling_mode") or flagged
        self.pooling = pooling_modes(modes) if modes else None
        self.pools_prompt = setting(config, "include_prompt", bool, file) is not False

    def layers(self, folder: ModelFolder) -> list[Callable[[Array], Array]]:
        """The steps between the pooling and the last Normalize."""
        layers: list[Callable[[Array], Array]] = []
        for kind, path in self._steps[: -1 if self.normalizes else None]:
            if kind in ("Dense", "Normalize"):
                layers.append(Dense.read(folder, path) if kind == "Dense" else unit_length)
            elif kind not in ("Transformer", "Pooling", "Dropout"):
                raise InvalidArgument(
                    f"{folder.where('modules.json')} lists {kind!r}, which flowrt lacks; "
                    "export it with `optimum-cli export onnx --library-name sentence_transformers`"
                )
        return layers
