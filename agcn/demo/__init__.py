"""`agcn demo`: a generated shop and its simulated traffic."""
