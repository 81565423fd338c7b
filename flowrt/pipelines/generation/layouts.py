"""Find a folder's encoder and decoder, whichever tool exported them, and prepare their graphs."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

from flowrt.api.loading import read_source
from flowrt.api.options import SessionOptions
from flowrt.errors import InvalidArgument
from flowrt.graph.model import Model
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.generation import names
from flowrt.pipelines.generation.caches import Layer, Past
from flowrt.pipelines.generation.config import Config
from flowrt.pipelines.generation.graphs import FIXED_INPUTS, NEW, renamed, simplified, token_axis
from flowrt.pipelines.generation.paging import NotPageable, with_pages

_DECODERS = "model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"
_PART = re.compile(r"^(encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model)")
_FED = (
    *(names.INPUT_IDS, names.MASK, names.POSITIONS, names.CACHE_POSITION),
    *(names.ENCODED, names.ENCODER_MASK, *FIXED_INPUTS),
)
# Each takes one scale from all the tokens of a run.
_DYNAMIC_QUANTIZERS = "DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"


@dataclass(frozen=True)
class Layout:
    """How a prepared decoder is to be run. With neither layers nor pasts, it has no cache."""

    layers: list[Layer] = field(default_factory=list)
    pasts: dict[str, Past] = field(default_factory=dict)
    batching: Literal["any length", "equal length", "none"] = "none"
    prompts: Literal["chunks", "tokens", "whole"] = "whole"
    """How much of a prompt one run of the decoder takes."""
    reuses_prefixes: bool = False
    notices: tuple[str, ...] = ()
    """Why it will be slower than it could be."""


class Models(NamedTuple):
    layout: Layout
    decoder: Model
    first: Model | None = None
    """Runs once for a sequence. It reads a whole prompt, or projects the encoder's result."""
    encoder: Model | None = None


def load_models(
    folder: ModelFolder, file: str | None, config: Config, options: SessionOptions
) -> Models:
    file = file or folder.file or config.decoder_file or next(filter(folder.has, _DECODERS), None)
    file = file or folder.model_source().rpartition("/")[2]
    place, named = posixpath.split(file)

    def sibling(part: str) -> str:
        """`encoder_model_q4.onnx` goes with `decoder_model_merged_q4.onnx`."""
        name = _PART.sub(part, named) if _PART.match(named) else f"{part}.onnx"
        beside = posixpath.join(place, name)
        return beside if place and folder.has(beside) else name

    def load(name: str) -> Model:
        return renamed(read_source(folder.model_source(name), options)[1], config.names)

    if named.startswith("encoder_model"):
        merged = sibling("decoder_model_merged")
        file = merged if folder.has(merged) else sibling("decoder_model")
    plain, cached = sibling("decoder_model"), sibling("decoder_with_past_model")
    first: Model | None
    if file in (plain, cached) and folder.has(cached):
        first, decoder = load(plain), load(cached)
    else:
        decoder = load(file)
        first = decoder if names.USE_CACHE in decoder.inputs else None
    _check_decoder(decoder, folder.where(file))
    encoder = None
    if names.ENCODED in (first or decoder).inputs:
        encoder = load(sibling("encoder_model"))
        if set(encoder.inputs) - encoder.defaults.keys() - {names.MASK} != {names.INPUT_IDS}:
            raise InvalidArgument(
                f"generate needs an encoder of text, but {folder.where(sibling('encoder_model'))} "
                f"takes {', '.join(encoder.inputs)}"
            )
    return _prepare(decoder, first, encoder, config, options)


def _check_decoder(model: Model, where: str) -> None:
    ids, logits = model.inputs.get(names.INPUT_IDS), model.outputs.get(names.LOGITS)
    if ids is None or logits is None or ids.rank != 2 or logits.rank not in (None, 3):
        raise InvalidArgument(
            f"{where} is not a language model's decoder: it must take input_ids [batch, tokens] "
            "and give logits [batch, tokens, vocabulary]"
        )
    for name in [name for name in model.inputs if name not in (*_FED, *model.defaults)]:
        is_returned = names.is_cross(name) or names.present_name(name) in model.outputs
        if not (names.is_past(name) and is_returned):
            raise InvalidArgument(f"generate does not know what to feed to {name!r} of {where}")


def _prepare(
    decoder: Model,
    first: Model | None,
    encoder: Model | None,
    config: Config,
    options: SessionOptions,
) -> Models:
    simplify = partial(simplified, disabled=frozenset(options.disabled_rewrites))
    pasts = [name for name in decoder.inputs if names.is_past(name) and not names.is_cross(name)]
    cross = [names.present_name(name) for name in decoder.inputs if names.is_cross(name)]
    outputs = [names.LOGITS, *map(names.present_name, pasts)]
    if cross and (first is None or not set(cross) <= first.outputs.keys()):
        raise InvalidArgument("no decoder in the folder computes the encoder's keys and values")
    if not pasts:
        notice = "it has no cache, so each token runs the whole text again; export it '-with-past'"
        whole = simplify(decoder, outputs, use_cache=False, new=NEW)
        return Models(Layout(notices=(notice,)), whole, None, encoder)
    # Exporters trace a separate graph or branch with a past on one token, and it may assume that.
    step = simplify(decoder, outputs, use_cache=True, new=1 if first else NEW)
    if first is not None:
        wanted = cross if encoder else outputs
        first = simplify(first, wanted, use_cache=False, new=NEW) if wanted else None
    try:
        if options.device != "cpu" or options.placement or options.stages != 1:
            raise NotPageable("a paged cache needs the whole model on the CPU, in one stage")
        step, layers, mixes_lengths = with_pages(step, pasts)
        layout = Layout(layers)
    except NotPageable as reason:
        described = {name: _describe_past(name, step, config) for name in pasts}
        layout = Layout(pasts=described, notices=(f"each token copies its cache, since {reason}",))
        mixes_lengths = _takes_left_padding(step, described)
    return Models(_with_abilities(layout, step, mixes_lengths), step, first, encoder)


def _describe_past(name: str, model: Model, config: Config) -> Past:
    spec = model.inputs.get(name)
    if spec is not None and spec.dtype is not None and spec.shape:
        axis = token_axis(spec)
        free = [
            1 if i == 0 else 0 if i == axis else config.head_size for i in range(len(spec.shape))
        ]
        shape = [d if isinstance(d, int) else n for d, n in zip(spec.shape, free, strict=True)]
        if None not in shape and shape[0] == 1:
            return Past(spec.dtype, tuple(size or 0 for size in shape), axis)
    raise InvalidArgument(f"generate cannot tell how to start the decoder's {name!r}, {spec}")


def _takes_left_padding(model: Model, pasts: Mapping[str, Past]) -> bool:
    """Operators that write in place, such as GroupQueryAttention, pad on the right."""
    return (
        {names.MASK, names.POSITIONS} <= model.inputs.keys()
        and names.CACHE_POSITION not in model.inputs
        and all(past.axis for past in pasts.values())
        and not any(node.operator.in_place for node in model.graph)
    )


def _with_abilities(layout: Layout, model: Model, mixes_lengths: bool) -> Layout:
    batch, new = model.inputs[names.INPUT_IDS].shape or ()
    if isinstance(new, int) and new != 1:
        raise InvalidArgument(
            f"generate needs a decoder of any length, but this takes {new} tokens"
        )
    # A branch on the length, as in Phi-3's long positions, applies to all the tokens of a run.
    branches = any(node.subgraphs for node in model.graph)
    layout = replace(
        layout,
        batching="none" if batch == 1 else "any length" if mixes_lengths else "equal length",
        prompts="tokens" if new == 1 else "whole" if branches else "chunks",
        reuses_prefixes=not branches and all(past.axis for past in layout.pasts.values()),
    )
    notice = None
    if any(node.op in _DYNAMIC_QUANTIZERS for node in model.graph):
        layout = replace(layout, batching="none", reuses_prefixes=False)
        notice = (
            "requests run one at a time and share no prefix, since dynamic quantization would let "
            "them change each other's text. A float32 file with precision='int8' has no such limit"
        )
    elif branches:
        notice = "prompts are read whole and share no prefix, since it may branch on their length"
    elif layout.batching == "none":
        notice = "requests run one at a time, since its batch size is fixed"
    elif layout.batching == "equal length":
        notice = "only requests of equal length run together, since it reads the cache's length"
    return replace(layout, notices=(*layout.notices, notice)) if notice else layout
