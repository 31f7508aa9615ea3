"""The Python API.

`config` is the path of an `agcn.yaml`, or its contents as a dict. A table is a path, or a pandas, polars or Arrow
table. `edges` gives tables to use in place of the configured files, by edge type. A `model` is the name of a built-in
scorer, or a model directory.
"""
