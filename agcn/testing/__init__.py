"""Real Redis servers and service processes, for tests and benchmarks.

This package needs the `test` extra (httpx), so the rest of `agcn` must not import it.
"""
