"""Products, factorizations, solvers and Fourier transforms."""
