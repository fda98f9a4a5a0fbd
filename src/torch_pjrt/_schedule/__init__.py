"""Chooses how each graph runs. Counts and sizes decide, never the clock, so runs repeat. Nothing here needs XLA."""
