"""The jobs that are known to fail with the default samples: entries, a pattern on runs, and the reason."""

FAILURES = [
    (
        "sparse.sampled_addmm sparse.mm.reduce to_sparse",
        "",
        "The device has no sparse tensors, and says so.",
    ),
]
