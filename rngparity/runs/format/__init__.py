"""A run record's files (docs/reference/record-format.md). A change that breaks readers raises the version."""
