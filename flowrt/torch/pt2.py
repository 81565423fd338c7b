"""Read a `.pt2` file, which `torch.export.save` writes."""

import logging
from typing import BinaryIO

import torch

from flowrt.errors import Fail
from flowrt.graph.model import Model
from flowrt.torch.export import root_cause, to_model
from flowrt.torch.modules import output_names

_log = logging.getLogger("flowrt")


def read_pt2(file: BinaryIO, label: str) -> Model:
    _log.warning(
        "loading %s can run code that it holds: load only .pt2 files that you trust", label
    )
    try:
        program = torch.export.load(file)
    except Exception as error:
        raise Fail(f"{label} is not a file of torch.export.save: {root_cause(error)}") from error
    return to_model(program, output_names(program))
