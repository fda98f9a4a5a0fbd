"""What is determined about an SVD or an eigendecomposition, whose vectors each have a free sign or phase.

The CPU's factors rebuild the input, are orthonormal and are in order. So the device's are if these results agree.
They are computed on the CPU, and autograd follows them back to the device.
"""

import torch


def _outer_products(left, right):
    """Of each pair of columns. Their phase cancels."""
    return left.unsqueeze(-2) * right.conj().unsqueeze(-3)


def _svd(u, values, v):
    rank = values.shape[-1]
    terms = _outer_products(u[..., :rank], v[..., :rank])
    rebuilt = (terms * values[..., None, None, :]).sum(-1)
    return values, terms, rebuilt, (u.mH @ u).detach(), (v.mH @ v).detach()


def _eigh(values, vectors):
    return _svd(vectors, values, vectors)


def _eig(values, vectors):
    order = (values.real + 0.37 * values.imag).argsort()  # torch promises none. The slope separates conjugates.
    values, vectors = values.gather(-1, order), vectors.gather(-1, order.unsqueeze(-2).expand_as(vectors))
    rebuilt = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return values, _outer_products(vectors, vectors), rebuilt.detach(), vectors.detach().norm(dim=-2)


INVARIANTS = {
    "svd": _svd,
    "svd_lowrank": _svd,
    "pca_lowrank": _svd,
    "linalg.svd": lambda u, values, vh: _svd(u, values, vh.mH),
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
}


def invariants(name, factors):
    return INVARIANTS[name](*(factor.cpu() for factor in factors))
