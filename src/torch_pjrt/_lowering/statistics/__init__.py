"""Ops that reduce, count, sort or draw."""
