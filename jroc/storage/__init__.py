"""The written format of a saved fit, and a reader for each older one."""
