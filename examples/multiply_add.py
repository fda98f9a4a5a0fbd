"""A Pallas op with a forward and a backward kernel, checked by torch.library.opcheck."""

import jax
import torch
from jax import Array
from jax.experimental import pallas as pl

import torch_pjrt

INTERPRET = jax.default_backend() != "tpu"  # on a GPU, Pallas compiles only kernels that are written for one


def forward_kernel(a_ref, b_ref, c_ref, out_ref):
    out_ref[...] = a_ref[...] * b_ref[...] + c_ref[...]


def backward_kernel(grad_ref, a_ref, b_ref, a_grad_ref, b_grad_ref):
    a_grad_ref[...] = grad_ref[...] * b_ref[...]
    b_grad_ref[...] = grad_ref[...] * a_ref[...]


def multiply_add_backward(grad, a, b, c):
    a_grad, b_grad = pl.pallas_call(backward_kernel, out_shape=[a, b], interpret=INTERPRET)(grad, a, b)
    return a_grad, b_grad, grad


@torch_pjrt.jax_op("example::multiply_add", backward=multiply_add_backward)
def multiply_add(a: Array, b: Array, c: Array) -> Array:
    return pl.pallas_call(forward_kernel, out_shape=a, interpret=INTERPRET)(a, b, c)


def main():
    a, b, c = inputs = [torch.randn(8, 128).to("xla").requires_grad_() for _ in range(3)]
    found, wanted = multiply_add(a, b, c), a * b + c
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(wanted.sum(), inputs))
    return torch.library.opcheck(multiply_add, inputs)


if __name__ == "__main__":
    print(main())
