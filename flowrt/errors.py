"""ONNX Runtime's exception classes, under one base."""


class FlowrtError(Exception):
    """A fault in a model, its inputs or the options, as opposed to a bug in flowrt."""


class Fail(FlowrtError):
    """A failure that no other class describes."""


class InvalidArgument(FlowrtError):
    """A feed, an output name or an option is wrong."""


class MissingInput(InvalidArgument, ValueError):
    """A required input was not fed. ONNX Runtime raises ValueError for this."""


class NoSuchFile(FlowrtError):
    """A model or its external data cannot be found."""


class InvalidProtobuf(FlowrtError):
    """The bytes are not an ONNX model."""


class InvalidGraph(FlowrtError):
    """The model parses, but breaks ONNX's rules."""


class NotImplemented(FlowrtError):
    """The model is valid, but needs something that flowrt lacks."""


class RuntimeException(FlowrtError):
    """A node failed while running. flowrt raises its subclass `NodeFailure`."""


class NodeFailure(RuntimeException, Fail):
    """ONNX Runtime raises one base or the other, depending on the operator."""


class ClusterUnavailable(Fail):
    """A cluster cannot be reached, or has no workers. The same call may pass later."""


class EPFail(FlowrtError):
    """A back end failed. Programs written for ONNX Runtime catch this, to fall back to the CPU."""


class ModelLoadCanceled(FlowrtError):
    """`SessionOptions.set_load_cancellation_flag` stopped a session from loading."""


class EngineError(FlowrtError):
    """For programs that import it. flowrt does not raise it, nor the classes below."""


class NoModel(FlowrtError):
    pass


class ModelLoaded(FlowrtError):
    pass


class NotFound(FlowrtError):
    pass


class DeviceReset(FlowrtError):
    pass


class ModelRequiresCompilation(FlowrtError):
    pass
