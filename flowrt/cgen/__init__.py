"""Exports a model with fixed sizes as C99 that needs no heap and no library but libm.

prepare ─► lowering, ops/ ─► emitter, products ─► program ─► files
the graph   each node as     loop nests over      calls and   templates/
            views and steps  strided tensors      memory
"""
