"""The estimators, one file each, and what they share. Importing this registers them."""

from jroc.estimators import adjusted, induced, pooled, rocgam, rocglm  # noqa: F401
