"""Check one training step of the pretrained distilgpt2.

python examples/check_training_step.py [EXECUTOR...]
"""

import sys

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import rngparity

NAME = "distilbert/distilgpt2"

model = AutoModelForCausalLM.from_pretrained(NAME).train()
ids = AutoTokenizer.from_pretrained(NAME)(
    "One seed should give one set of masks.", return_tensors="pt"
).input_ids


def step(ids: Tensor) -> Tensor:
    """The check runs the backward pass of whatever is returned."""
    return model(input_ids=ids, labels=ids, use_cache=False).loss


report = rngparity.check(step, ids, executors=sys.argv[1:] or ["inductor"])
print(report)
sys.exit(not report.ok)
