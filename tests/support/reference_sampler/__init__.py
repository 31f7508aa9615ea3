"""A slow, obvious version of the sampler in plain Python.

It shares no feature code, constant or column order with the sampler. Trained models depend on those, so a change to any
of them must fail a test.
"""
