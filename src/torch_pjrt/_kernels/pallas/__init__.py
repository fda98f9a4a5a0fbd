"""The Pallas kernels that ship as overrides. On the CPU platform they run in interpret mode."""
