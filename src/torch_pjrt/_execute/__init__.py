"""A graph becomes a program, which is queued and launched. A failure spoils only what depends on it."""
