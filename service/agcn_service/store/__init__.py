"""The graph and its logs in Redis. No other package imports redis."""
