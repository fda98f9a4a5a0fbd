"""XLA's CPU platform. docs/performance.md gives the reasons for what it does."""
