import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # workers and scripts import planted_executors too
