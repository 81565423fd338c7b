"""A back end that behaves as a GPU does: its tensors are opaque, and its work is only queued."""

import numpy as np

from flowrt.backends.cpu import CpuBackend


class Tensor:
    def __init__(self, array, device, ready):
        self.array, self.device, self.ready = array, device, ready

    def __array__(self, *arguments, **keywords):
        raise AssertionError("a device tensor was read by NumPy")

    def __reduce__(self):
        raise AssertionError("a device tensor was pickled")


def each(value, function):
    return [each(item, function) for item in value] if isinstance(value, list) else function(value)


class Opaque:
    option_names = ("label", "speed")

    def __init__(self, settings):
        self.options = settings.options
        self.log = []
        self.cpu = CpuBackend(settings)
        self.queued = []

    def __getstate__(self):
        return vars(self) | {"queued": []}

    def refuses(self, graph, node):
        return "it has no Softmax" if node.op == "Softmax" else None

    def cost(self, graph, node, sizes):
        return 1e-6

    def compile(self, partition, weights):
        return OpaqueProgram(self, partition.device, self.cpu.compile(partition, weights))

    def to_device(self, array, device):
        assert type(array) is np.ndarray
        self.log.append(("to_device", device))
        return Tensor(array.copy(), device, ready=True)

    def to_host(self, tensor):
        assert tensor.ready, "a tensor was read before the device had finished it"
        self.log.append(("to_host", tensor.device))
        return tensor.array

    def synchronize(self, device):
        self.log.append(("synchronize", device))
        for tensor in list(self.queued):
            tensor.ready = True

    def close(self):
        self.log.append(("close", None))


class Linked(Opaque):
    def copy_to(self, tensor, device):
        self.log.append(("copy_to", device))
        return Tensor(tensor.array, device, ready=True)


class OpaqueProgram:
    def __init__(self, backend, device, program):
        self.backend, self.device, self.program = backend, device, program

    def run(self, inputs, context):
        outputs = self.program.run(each(list(inputs), self.unwrap), context)
        assert ("close", None) not in self.backend.log
        return each(outputs, self.wrap)

    def unwrap(self, tensor):
        assert isinstance(tensor, Tensor)
        assert tensor.device == self.device
        return tensor.array

    def wrap(self, array):
        tensor = Tensor(array, self.device, ready=False)
        self.backend.queued.append(tensor)
        return tensor
