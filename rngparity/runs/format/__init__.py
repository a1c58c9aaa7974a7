"""The files of a run record. docs/runs.md describes them; a change that breaks readers raises the version."""
