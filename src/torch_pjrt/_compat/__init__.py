"""Glue for other libraries, and the names that torch_xla scripts use."""
