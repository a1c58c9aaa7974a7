"""The errors, records and small tools that every layer uses. Importing this package does not import torch."""
