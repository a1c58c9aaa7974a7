# Copy to .github/workflows/rngparity.yml. Set the repository variable RNGPARITY_URL to the git URL that you
# get rngparity from, and name your own model and inputs below.
name: rngparity
on: [push, pull_request]

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          URL: ${{ vars.RNGPARITY_URL }}
        run: pip install . "rngparity @ git+$URL"
      - name: Check the model
        # An empty accepted.toml accepts nothing. Add to it by running this with --accept-new.
        run: >-
          rngparity check 'model.py:Net().train()' --args 'torch.randn(8, 16)'
          --executors inductor --timeout 15m --accepted accepted.toml --html rngparity.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: rngparity
          path: rngparity.html
      - name: Check the compilers themselves
        if: always()
        run: pytest rngparity
