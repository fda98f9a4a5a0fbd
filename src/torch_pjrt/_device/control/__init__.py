"""torch.cond, while_loop, scan and map as branches and loops inside a program."""
