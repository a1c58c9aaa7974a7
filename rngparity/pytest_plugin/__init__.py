"""The pytest plugin. Every pytest run on the machine loads it, so it must not import torch."""
