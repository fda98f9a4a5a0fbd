"""The jobs that are known to fail with the default samples: entries, a pattern on runs, and the reason."""

FAILURES = [
    (
        "sparse.sampled_addmm sparse.mm.reduce to_sparse",
        "",
        "The device has no sparse tensors, and says so.",
    ),
    (
        "special.bessel_j0 special.bessel_j1 special.bessel_y1",
        "values-float64",
        "The CPU's kernel is off by up to 1e-6. The device's values agree with SciPy's to 1e-10.",
    ),
    (
        "nn.functional.linear",
        "out",
        "torch's own composite rejects a strided `out=` for a batched input, on the CPU too.",
    ),
    (
        "matrix_exp",
        "values-bfloat16",
        "The CPU's kernel returns NaN or garbage in bfloat16. The device computes in float32.",
    ),
]
