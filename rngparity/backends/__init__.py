"""The executors: one file for each family, and the registry. They know no property."""
