"""A worker's cached view of the store."""
