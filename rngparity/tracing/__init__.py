"""What a draw is, and finding draws in eager runs, FX graphs and Thunder traces."""
