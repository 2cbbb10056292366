"""The machine: its devices, the cache of programs, and safe writing."""
