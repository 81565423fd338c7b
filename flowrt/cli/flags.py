"""The arguments that the commands share."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flowrt.api.options import WORKER_WAIT, SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.errors import InvalidArgument

Model = Annotated[
    str,
    Argument(
        help="A model file, a URL, or hf://owner/repo/path. Loading a .pt2 file can run its code.",
        show_default=False,
    ),
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="NAME=FILE.npy", help="One input, or FEEDS.npz for several."),
]
Dims = Annotated[
    list[str] | None, Option("--dim", metavar="NAME=SIZE", help="The value of a free size.")
]
Fabric = Annotated[
    Path | None, Option(metavar="FILE.toml", help="A wafer profile, in place of the device's own.")
]
WaferDtype = Annotated[str, Option(help="The wafer's numbers: float32, float16 or bfloat16.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class SessionFlags:
    """The flags of each command that opens a session. A field sets the option of its name."""

    threads: Annotated[
        int, Option(min=0, help="The most threads for one run. 0 is all available.")
    ] = 0
    device: Annotated[
        str,
        Option(help="Gets every node that it can run: cpu, cuda, cuda:1, mps, xpu, wse or wse3."),
    ] = "cpu"
    scheduler: Annotated[
        str, Option(help="threads, synchronous, or a Dask scheduler's address, as tcp://HOST:8786.")
    ] = "threads"
    stages: Annotated[int, Option(min=1, help="Cut the CPU graph into this many stages.")] = 1
    place: Annotated[
        list[str] | None,
        Option(metavar="PATTERN=DEVICE", help="Put the nodes of these names on a device."),
    ] = None
    fabric: Fabric = None
    wafer_dtype: WaferDtype = "float32"
    worker_wait: Annotated[
        float, Option(min=0, help="Seconds to wait for a cluster to have workers.")
    ] = WORKER_WAIT
    kernels: Annotated[str, Option(help="vector, or numpy for the plain operators.")] = "vector"
    precision: Annotated[
        str, Option(help="float32, or int8 or bfloat16 for faster, less accurate products.")
    ] = "float32"

    def options(self) -> SessionOptions:
        options = asdict(self)
        options.update(
            num_threads=options.pop("threads"), placement=placement(options.pop("place"))
        )
        return SessionOptions(**options)

    def open(self, model: str) -> InferenceSession:
        return InferenceSession(model, self.options())


def with_session_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `SessionFlags` in place of a command's parameter `shared`."""
    own, shared = signature(command, eval_str=True).parameters, signature(SessionFlags).parameters
    if "shared" not in own:
        return command

    @wraps(command)
    def gathering(**given: Any) -> None:
        command(shared=SessionFlags(**{name: given.pop(name) for name in shared}), **given)

    listed = [p for name in own for p in (shared.values() if name == "shared" else [own[name]])]
    vars(gathering)["__signature__"] = Signature([p.replace(kind=p.KEYWORD_ONLY) for p in listed])
    return gathering


def placement(rules: Sequence[str] | None) -> dict[str, str]:
    """`options.placement`, from the values of `--place`."""
    devices: dict[str, str] = {}
    for rule in rules or ():
        pattern, _, device = rule.rpartition("=")
        if not pattern or not device:
            raise InvalidArgument(f"--place takes PATTERN=DEVICE, got {rule!r}")
        # The last rule that matches wins, so a repeated pattern moves to the end.
        devices.pop(pattern, None)
        devices[pattern] = device
    return devices


def check_destination(path: Path | None, suffixes: Sequence[str]) -> None:
    """Refuse a bad `--output` before the work, not after it."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise InvalidArgument(f"--output must end in {' or '.join(suffixes)}, got {str(path)!r}")
    if not path.parent.is_dir():
        raise InvalidArgument(f"--output: the folder {str(path.parent)!r} does not exist")
