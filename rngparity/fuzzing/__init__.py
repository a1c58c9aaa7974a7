"""The fuzzer: generated programs, a quick screen of each, and a shrunk script for each distinct fault.

The campaign, the shrinker and the grouping run in the caller's process. Compilers run only in workers.
"""
