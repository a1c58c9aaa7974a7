"""A Lightning run whose resume loses the generator's state: found by `diff`, and mended.

Lightning's checkpoints hold the weights and the optimizer, but not the generators. So a resumed run gets
other dropout masks than the uninterrupted one.
"""

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import rngparity


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


class Mended(Regression):
    """The mend that `diff` advises."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["generators"] = rngparity.get_state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        rngparity.set_state(checkpoint["generators"])


def fit(kind: type[Regression], epochs: int, checkpoint: Path | None = None) -> lightning.Trainer:
    torch.manual_seed(0)
    inputs = torch.randn(96, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), batch_size=16)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
    trainer.fit(kind(), loader, ckpt_path=checkpoint)
    return trainer


def compare(kind: type[Regression], folder: Path) -> None:
    with rngparity.record(folder / "whole"):
        fit(kind, epochs=4)
    fit(kind, epochs=2).save_checkpoint(folder / "half.ckpt")
    with rngparity.record(folder / "resumed"):
        fit(kind, epochs=4, checkpoint=folder / "half.ckpt")
    print(f"{kind.__name__}:", rngparity.diff(folder / "whole", folder / "resumed"))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    for kind in Regression, Mended:
        with tempfile.TemporaryDirectory() as folder:
            compare(kind, Path(folder))
