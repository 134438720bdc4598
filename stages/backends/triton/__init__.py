"""The GPU backend. Every sum runs in one fixed order, so a row's result never depends on the other rows.

Its modules need Triton, so they are imported only when these kernels are chosen.
"""
