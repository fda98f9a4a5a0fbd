"""From a JAX function to a running PJRT executable. Knows nothing of tensors or tapes."""
