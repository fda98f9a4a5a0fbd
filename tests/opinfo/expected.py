"""The jobs that are known to fail or to fall back with the default samples. A listed job that does not is a failure."""

VALUES_DIFFER = r"^AssertionError: (Tensor-likes|Scalars) are not (close|equal)"

# Entries, a pattern on runs, a pattern on the error, and the reason.
FAILURES = [
    (
        "special.bessel_j0 special.bessel_j1 special.bessel_y1",
        "values-float64",
        VALUES_DIFFER,
        "The CPU's kernel is off by up to 1e-6. The device's values agree with SciPy's to 1e-10.",
    ),
    (
        "nn.functional.linear",
        "out",
        "^RuntimeError: The size of tensor a .* must match the size of tensor b",
        "torch's own composite rejects a strided `out=` for a batched input, on the CPU too.",
    ),
    (
        "special.zeta",
        "edges",
        VALUES_DIFFER,
        "For a huge exponent the CPU's series overflows to NaN. The device gives the limit, 0.",
    ),
    (
        "ldexp",
        "edges-int64",
        VALUES_DIFFER,
        "For 0 and a huge exponent the CPU computes 0 * inf, which is NaN. The device gives 0.",
    ),
    (
        "masked.logsumexp",
        "edges-int64",
        VALUES_DIFFER,
        "It casts a float32 result to int64, which for the extreme integers is out of range or off by rounding.",
    ),
    (
        "matrix_exp",
        "values-bfloat16",
        VALUES_DIFFER,
        "The CPU's kernel returns NaN or garbage in bfloat16. The device computes in float32.",
    ),
]

# Entries, a pattern on runs, the op that runs on the CPU, and the reason.
FALLBACKS = [
    ("chalf", "", "aten::copy_", "XLA has no complex32."),
    ("masked_fill", "errors", "aten::masked_fill.Tensor", "The CPU says whether a complex value fits a real tensor."),
]
