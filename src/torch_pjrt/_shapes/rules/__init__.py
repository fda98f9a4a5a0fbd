"""Runs a jaxpr whose sizes are symbolic on arrays that are padded to fixed bounds."""
