"""The fuzzer: generated programs, a quick screen of each, and a shrunk script for each distinct fault.

In the caller's process, `campaign` hands out what `generating` makes, and `triage` groups, shrinks and writes
up the symptoms. Compilers run only in the workers of `pool`. There `examining` screens each variant, and has
the properties of `check` judge whatever the screen suspects.
"""
