"""Many devices and many processes: meshes, the process group "xla", and sharded checkpoints."""
