"""Point fits, replicates, intervals, tests and differentiable criteria."""
