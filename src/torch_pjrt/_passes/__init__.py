"""Decisions about graphs. Nothing here compiles or runs anything, or touches an array."""
