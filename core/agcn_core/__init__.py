"""Configuration, tables, node records, the sampler, scorers, ranking and evaluation."""
