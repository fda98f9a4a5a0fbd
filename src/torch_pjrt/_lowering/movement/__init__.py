"""Ops that make, move or pick elements."""
