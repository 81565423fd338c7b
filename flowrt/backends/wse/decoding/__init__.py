"""Places one step of a decoder, with its key-value cache on the wafer, from shapes alone."""

from flowrt.backends.wse.decoding.config import model_from_config
from flowrt.backends.wse.decoding.placement import PlacedDecoder, place_decoder
from flowrt.backends.wse.decoding.step import cache_inputs

__all__ = ["PlacedDecoder", "cache_inputs", "model_from_config", "place_decoder"]
