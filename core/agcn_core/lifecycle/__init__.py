"""What happens to a model after training: the gate, the list of versions, and drift."""
