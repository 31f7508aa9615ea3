"""The engine: one process for each GPU, which scores the history networks' jobs of all workers in batches."""
