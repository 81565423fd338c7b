"""`io_binding_helper` is flowrt's. The model tools are the real package's, if it is installed."""

import sys

# Those tools import each other by their bare names.
sys.path += __path__
