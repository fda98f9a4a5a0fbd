"""The names that scripts import from torch_xla. `names.py` says which file serves which."""
