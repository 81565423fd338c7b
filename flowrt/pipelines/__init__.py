"""Pipelines: a model with a step before and a step after, from text and images to answers."""

from flowrt.pipelines.base import Pipeline
from flowrt.pipelines.lookup import pipeline

__all__ = ["Pipeline", "pipeline"]
