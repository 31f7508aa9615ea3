"""The sampler of the history network: path statistics for each pair of a target and a history node."""
