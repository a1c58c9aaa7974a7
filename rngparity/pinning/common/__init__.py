"""The two kinds of pinned streams, whatever the front end."""
