"""Telling a real difference between two runs from rounding or chance."""
