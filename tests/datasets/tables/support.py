"""A job in miniature: each split is pickled and read by itself, as a worker would."""

import io
import pickle
from itertools import pairwise

import numpy as np
import pyarrow as pa

from flowrt.datasets.sizing import PartSizes
from flowrt.datasets.tables.dataset import open_dataset
from flowrt.datasets.tables.text import TextOptions
from flowrt.datasets.tables.transform import Transform
from flowrt.datasets.tables.writers import write_tables
from flowrt_kernels.specs import Spec


def spec(dtype, *row):
    return Spec(np.dtype(dtype), (None, *row))


def echo(feeds):
    return {"y": feeds["x"]}


def results(location, x, function=echo, *, keep=(), on_error="raise", rows=7, batch=4, **options):
    locations = location if isinstance(location, dict) else {"": location}
    specs = x if isinstance(x, dict) else {"x": x}
    data = open_dataset(locations, specs, keep=keep, options=TextOptions(**options))
    transform = Transform.prepare(data, function, ["y"], on_error, {})
    for start, stop in pairwise(PartSizes(rows, rows).edges(data, 1, rows_are_separate=True)):
        split, copy = pickle.loads(pickle.dumps((data.split(start, stop), transform)))
        yield from (copy.apply(function, each) for each in split.batches(batch))


def table(*arguments, **keywords):
    return pa.concat_tables(result.table() for result in results(*arguments, **keywords))


def scored(*arguments, **keywords):
    return table(*arguments, **keywords).to_pydict()


def written(kind, *arguments, **keywords):
    file = io.BytesIO()
    write_tables(file, kind, (result.table() for result in results(*arguments, **keywords)))
    return file.getvalue()
