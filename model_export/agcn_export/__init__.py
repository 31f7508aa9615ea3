"""The network in torch, its training samples, training and export."""
