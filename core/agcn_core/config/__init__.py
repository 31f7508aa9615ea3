"""The contents of `agcn.yaml`, and its loader."""
