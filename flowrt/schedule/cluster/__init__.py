"""Run plans on a `dask.distributed` cluster. Importing this package imports `distributed`.

Every task is repeatable, and Dask places, retries and balances it. A task names its model but
does not carry it: a worker that lacks the model downloads it from the client, once.
"""
