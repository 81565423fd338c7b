"""How large and how deep a model may be. Past these it is damaged or hostile, and is refused."""

MAX_ELEMENTS = 2**48
MAX_PROTOBUF_BYTES = 2**31 - 1  # protobuf's own limit
MAX_DENSIFIED_BYTES = 2**32
MAX_SUBGRAPH_DEPTH = 30
MAX_TYPE_DEPTH = 30
MAX_CALL_DEPTH = 100
MAX_INLINED_NODES = 500_000

# To survive the deletion of a model's files, small ones are copied and others are kept open. These
# two cap that effort, and never cause a refusal.
MAX_COPIED_BYTES = 2**24
MAX_HELD_FILES = 64
