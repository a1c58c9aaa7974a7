"""What differs between releases: upstream's private names, our patches of upstream, and our own old names."""
