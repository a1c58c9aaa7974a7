"""Telling another stream from rounding."""
