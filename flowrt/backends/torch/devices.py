"""Turn a device's name into a torch device, and set torch up to run flowrt's steps on it."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from flowrt.errors import EPFail, InvalidArgument
from flowrt_kernels.locks import ForkSafeLock

_WITHOUT_A_GPU = ("cpu", "meta")

# TF32 is set for the whole process, and a CUDA graph has one set of buffers. So one thread at a
# time queues work. It does not wait for the GPU meanwhile, and the GIL would allow little more.
_queueing = ForkSafeLock()

# torch's exp, erf and the like come from MKL, which sets itself up on its first call. If two
# threads make that call together, one may get only 4 digits right. So it is made here, on one.
torch.ones(1, dtype=torch.float32, device="cpu").exp()


def parse_device(name: str) -> torch.device:
    """``torch:NAME`` is any of torch's devices. Plain ``torch`` is its GPU, or else its CPU."""
    if name == "torch":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.device(name.removeprefix("torch:"))
    except RuntimeError:
        raise InvalidArgument(
            f"{name!r} is not a device of torch's; write it as cuda, cuda:1, mps, xpu or torch:cpu"
        ) from None


def find_device(name: str, default_index: int | None = None) -> torch.device:
    """The device on this machine, with its index."""
    device = parse_device(name)
    if device.type in _WITHOUT_A_GPU:
        return torch.device(device.type)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise EPFail(
            f"the device {name!r} is not available: torch {torch.__version__} finds no "
            f"{device.type} device here; install the build of torch for your GPU"
        )
    choices = (index for index in (device.index, default_index) if index is not None)
    if (index := next(choices, None)) is None:
        index = _own_index(device.type)
    if index >= (count := torch.accelerator.device_count()):
        raise EPFail(f"there is no {device.type}:{index}; the last is {device.type}:{count - 1}")
    return torch.device(device.type, index)


def device_name(device: torch.device) -> str:
    """flowrt's name for a device that has its index."""
    return str(device) if device.type in ("cuda", "mps", "xpu") else f"torch:{device}"


def _own_index(kind: str) -> int:
    """torch's current device, or on a Dask worker the GPU that the fewest other workers have."""
    if kind != "mps" and (distributed := sys.modules.get("distributed")):
        with suppress(ValueError):  # This thread is not running a worker's task.
            return _claimed(kind, Path(distributed.get_worker().local_directory).parent)[0]
    return int(torch.accelerator.current_device_index())


@cache
def _claimed(kind: str, folder: Path) -> tuple[int, FileLock]:
    gpus = torch.get_device_module(kind)
    names = [str(gpus.get_device_properties(index).uuid) for index in range(gpus.device_count())]
    return claim_gpu(names, folder)


def claim_gpu(uuids: list[str], folder: Path) -> tuple[int, FileLock]:
    """The index of the first GPU with the fewest holders, and the lock that holds it.

    Locks go by UUID, since dask-cuda gives each worker its own order, with its own GPU first.
    """
    places = ((turn, index) for turn in itertools.count() for index in range(len(uuids)))
    while True:
        turn, index = next(places)
        lock = FileLock(folder / f"flowrt-gpu-{uuids[index]}-{turn}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return index, lock


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Shut out the caller's autograd, inference mode, autocast and choice of stream.

    All work goes on the default stream, so it stays in order whichever thread queues it.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():  # Its tensors could not be written in a later run.
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
        yield


@contextmanager
def computing(device: torch.device, threads: int, tf32: bool) -> Iterator[None]:
    """As `using`, with the settings that a program's arithmetic needs."""
    with ExitStack() as stack:
        stack.enter_context(using(device))
        if device.type == "cuda":
            stack.enter_context(_queueing)
            stack.enter_context(float32_precision(tf32))
        elif device.type == "cpu" and (before := torch.get_num_threads()) != threads:
            stack.callback(torch.set_num_threads, before)
            torch.set_num_threads(threads)
        yield


@contextmanager
def float32_precision(tf32: bool) -> Iterator[None]:
    """By default torch lets cuDNN round float32 to TF32, which keeps 10 bits of the 23."""
    backends = torch.backends
    with ExitStack() as stack:
        for flags in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            if ((before := flags.fp32_precision) == "tf32") != tf32:
                stack.callback(setattr, flags, "fp32_precision", before)
                flags.fp32_precision = "tf32" if tf32 else "ieee"
        yield


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        # Waiting for the whole device would break a capture that another thread has under way.
        torch.cuda.default_stream(device).synchronize()
    elif device.type not in _WITHOUT_A_GPU:
        torch.accelerator.synchronize(device)


def timing_event(device: torch.device) -> Any:
    """An event behind the work that is queued so far, or None where work is not queued."""
    if device.type in _WITHOUT_A_GPU:
        return None
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators for the CPU and for Apple's GPUs raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError) or any(p in str(error) for p in phrases)


@contextmanager
def allocating(device: torch.device, value: Any) -> Iterator[None]:
    """As `using`, to make a copy of an array or a tensor on the device."""
    try:
        with using(device):
            yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise EPFail(
            f"{device} ran out of memory for a tensor of shape {list(value.shape)}, which takes "
            f"{value.nbytes / 1e6:,.1f} MB. Try a smaller batch. torch says: {error}"
        ) from None
