"""The item index that a load derives from users' sequences: co-occurrence, triangles and the catalogue."""
