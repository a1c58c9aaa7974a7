"""Findings and reports, as text, JSON and HTML, and the lists of findings that are expected."""
