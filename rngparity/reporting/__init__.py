"""Findings and reports, and their text, JSON and HTML."""
