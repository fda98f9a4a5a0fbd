"""XLA's CPU platform. docs/performance.md has the library kernels, and what affects the process. Inside programs:

- Arrays keep the layout that their readers want, as XLA would transpose before and after each library's call.
- A weight's update depends on the backward pass's last read of it, or XLA would copy the weight first.
- Convolutions that no library takes are products, or sums of shifted images. XLA's own transpose their weights on each
  run, and take a naive loop for small maps.
- Sines are computed once, and what a norm reads is written once. XLA would work them out again in each layer.
- A recomputed block depends on the gradient before it, since this platform ignores barriers.
- A product with few rows leaves one thread out while the user's code runs, and helpers stay awake between calls.
- Small writes into a large half-precision array are calls. XLA would convert all of it to float32 and back.
- Threefry is one pass, and rows are reduced in vectors. YNNPACK would be as fast, but gives wrong values.
"""
