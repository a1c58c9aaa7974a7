"""Whole training runs: `record` keeps one, `diff` compares two, and `audit` searches one.

Nothing is imported here: `rngparity record` must leave it to the script to import torch and NumPy.
"""
