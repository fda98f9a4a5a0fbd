"""Kernels that users bring: overrides of ATen ops, JAX and Pallas ops, and JAX interop."""
