"""A graph becomes a program: it is traced with JAX, lowered, and compiled or read from the disk."""
