"""Rewrites and analyses of graphs. Nothing here compiles or runs anything, or touches an array."""
