"""Simulated data with known truth, and studies of size, power and accuracy."""
