"""Attention in memory that is linear in the length. `forms.py` chooses how a call is computed."""
