"""Ops that need more than a lowering: the host, other ops, or a gradient of their own."""
