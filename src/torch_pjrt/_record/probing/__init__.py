"""Asks torch what a call returns, and whether it is valid, without computing the answer."""
