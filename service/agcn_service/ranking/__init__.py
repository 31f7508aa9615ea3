"""The request path, from a validated request to a ranked result."""
