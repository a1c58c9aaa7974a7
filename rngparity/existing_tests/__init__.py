"""`--rngparity-guard` and `--rngparity-watch`: what the plugin offers a test suite that stays unchanged."""
