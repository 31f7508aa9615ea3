"""Offline evaluation of a scorer on held-out pairs, against the built-in scorers and the user's baseline."""
