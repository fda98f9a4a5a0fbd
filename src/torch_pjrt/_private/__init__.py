"""All that this package uses of torch and JAX that they do not promise to keep. Look here first after an upgrade."""
