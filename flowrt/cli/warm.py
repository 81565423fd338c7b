"""`flowrt warm`: fill the compile cache, as when building a container image."""

import tempfile

from flowrt.cli import flags
from flowrt.cli.output import print_json, say
from flowrt_kernels.simd.compiler import cache, kernel


def warm(json: flags.Json = False) -> None:
    """Compile every vector kernel for this processor, so that no later run has to."""
    from flowrt.backends.wse.placer.annealing import anneal

    folder = cache.directory()
    # Runs get by without a cache, but filling it is this command's whole job.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    count = kernel.warm()
    anneal.load()
    if json:
        print_json({"kernels": count, "cache": str(folder)})
    else:
        say(f"{count} kernels are ready in {folder}")
