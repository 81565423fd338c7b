"""The `generate` pipeline: text from a language model, for many requests at once."""

from flowrt.pipelines.generation.pipeline import Generate
from flowrt.pipelines.generation.request import Generation

__all__ = ["Generate", "Generation"]
