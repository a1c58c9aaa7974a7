"""Pinning Thunder's traces. Its modules import Thunder."""
