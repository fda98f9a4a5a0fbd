"""All of padding: families of graphs, formulas for their sizes, buckets, and the ops on padded arrays."""
