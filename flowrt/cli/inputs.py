"""Feeds for a command: read from `--input`, and made up for commands that only inspect or time."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flowrt.api.made_up import known_category, make_up
from flowrt.api.node_arg import NodeArg
from flowrt.api.session import InferenceSession
from flowrt.cli.output import notice
from flowrt.device.work import ASSUMED_BATCH, ASSUMED_SIZE
from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import describe

Feeds = dict[str, Array]

_MOST_DIGITS = 10


def read_inputs(session: InferenceSession, arguments: Sequence[str] | None) -> Feeds:
    names = [arg.name for arg in session.get_inputs()]
    feeds: Feeds = {}
    for argument in arguments or ():
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        loaded = _load(path or name)
        if isinstance(loaded, dict):
            arrays = _pick(loaded, name, path) if name and path else loaded
        elif (name and path) or len(names) == 1:
            arrays = {name if name and path else names[0]: loaded}
        else:
            raise InvalidArgument(
                f"say which input {argument!r} is, as NAME={argument}; "
                f"the model's inputs are {', '.join(map(repr, names))}"
            )
        if twice := arrays.keys() & feeds.keys():
            raise InvalidArgument(f"the input {min(twice)!r} is given twice")
        feeds |= arrays
    return feeds


def _pick(archive: Feeds, name: str, path: str) -> Feeds:
    if name not in archive and len(archive) != 1:
        raise InvalidArgument(f"{path!r} has no array {name!r}; it holds {', '.join(archive)}")
    return {name: archive.get(name, next(iter(archive.values())))}


def _load(path: str) -> Array | Feeds:
    if not Path(path).is_file():
        raise NoSuchFile(f"the input file {path!r} does not exist")
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = "it is not NumPy data, or holds Python objects" if "pickle" in str(error) else error
        raise InvalidArgument(f"cannot read {path!r} as .npy or .npz: {cause}") from error


def free_sizes(
    session: InferenceSession, dims: Sequence[str] | None, feeds: Mapping[str, Array]
) -> dict[str, int]:
    """The sizes that `--dim` and the given feeds fix."""
    axes = [
        (arg.name, axis, name)
        for arg in session.get_inputs()
        for axis, name in enumerate(_size_names(arg))
        if isinstance(name, str)
    ]
    sizes = {
        name: feeds[feed].shape[axis]
        for feed, axis, name in axes
        if feed in feeds and axis < feeds[feed].ndim
    }
    known = list(dict.fromkeys(name for _, _, name in axes))
    for name, size in parse_dims(dims).items():
        if name not in known:
            listed = ", ".join(map(repr, known)) or "none"
            raise InvalidArgument(f"--dim: no free size is named {name!r}; the model has {listed}")
        _fix_size(sizes, name, size)
    return sizes


def parse_dims(dims: Sequence[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for argument in dims or ():
        name, _, size = argument.rpartition("=")
        if not (name and size.isdecimal() and len(size) <= _MOST_DIGITS):
            raise InvalidArgument(
                f"--dim takes NAME=SIZE with a whole number of up to {_MOST_DIGITS} digits, "
                f"got {argument!r}"
            )
        _fix_size(sizes, name, int(size))
    return sizes


def _fix_size(sizes: dict[str, int], name: str, size: int) -> None:
    if sizes.setdefault(name, size) != size:
        raise InvalidArgument(f"--dim {name}={size} contradicts the size {sizes[name]} given")


def _size_names(arg: NodeArg) -> list[int | str]:
    return [f"{arg.name}[{axis}]" if dim is None else dim for axis, dim in enumerate(arg.shape)]


def input_shapes(
    session: InferenceSession, dims: Sequence[str] | None, feeds: Mapping[str, Array]
) -> dict[str, tuple[int, ...]]:
    """A shape for each tensor that was not fed. Says which sizes it had to assume."""
    sizes = free_sizes(session, dims, feeds)
    assumed: dict[str, int] = {}

    def size(axis: int, dim: int | str) -> int:
        if isinstance(dim, int) or dim in sizes:
            return sizes[dim] if isinstance(dim, str) else dim
        return assumed.setdefault(dim, ASSUMED_SIZE if axis else ASSUMED_BATCH)

    shapes = {
        arg.name: tuple(size(*item) for item in enumerate(_size_names(arg)))
        for arg in session.get_inputs()
        if arg.name not in feeds and arg.type.startswith("tensor")
    }
    if assumed:
        listed = ", ".join(f"{name}={size}" for name, size in assumed.items())
        notice(f"Assuming {listed}. Choose with --dim NAME=SIZE.")
    return shapes


def complete_inputs(
    session: InferenceSession, arguments: Sequence[str] | None, dims: Sequence[str] | None
) -> Feeds:
    """The given inputs, and made-up values for the rest."""
    feeds = read_inputs(session, arguments)
    model, random = session._engine.model, np.random.default_rng(0)
    made_up = {
        name: make_up(model.inputs[name].dtype, shape, random, known_category(model.graph, name))
        for name, shape in input_shapes(session, dims, feeds).items()
    }
    if made_up:
        listed = ", ".join(f"{name} {describe(array)}" for name, array in made_up.items())
        notice(f"Made-up inputs: {listed}. Give real ones with --input.")
    return feeds | made_up
