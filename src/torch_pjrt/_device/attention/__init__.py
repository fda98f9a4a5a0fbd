"""Attention as torch sees it: `scaled_dot_product_attention`, on dense and jagged tensors, and `flex_attention`."""
