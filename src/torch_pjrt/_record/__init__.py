"""A call becomes a plan, and then a node on its thread's tape, which is cut into graphs."""
