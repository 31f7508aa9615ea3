"""The Redis store, the HTTP API, deadlines, experiments and metrics."""
