"""Ops over the neighbourhoods of an image or a signal."""
