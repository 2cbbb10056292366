"""Schemes, reducers and the runner behind every bootstrap, test and study."""
