"""The machinery of `splitfuse bench`. The command is the interface; these modules are private.

`workloads` and `sweeps` say what to measure, `runner` measures it, and `tables` and `chart` show
the `results`. `formats` and the `format_` modules do the same for cache formats in a whole model.
Only measuring needs PyTorch.
"""
