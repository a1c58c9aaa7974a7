"""Which draw got which stream, which op went wrong, and why.

A claim about a stream stands only if replaying it in eager gives the outputs that were observed.
"""
