"""Forms of ops that are faster on the CPU platform, and only there. Other platforms get XLA's own best path."""
