"""Sampling and scoring with the history network on a device: a CUDA GPU, or the CPU in its place."""
