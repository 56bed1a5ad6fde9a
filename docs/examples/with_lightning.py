"""Time one run of Lightning: python with_lightning.py [LOGDIR [SEED]], or the same under torchrun."""

import os
import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from mlperf_train.api import LightningLog


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(20, 2)

    def training_step(self, batch):
        rows, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(rows), labels)

    def validation_step(self, batch):
        rows, labels = batch
        self.log("accuracy", (self.layer(rows).argmax(-1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def examples(count, seed):
    """An example is positive if its features add up to more than zero."""
    rows = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(rows, (rows.sum(1) > 0).long())


def main(logdir="logs/lightning", seed="0"):
    lightning.seed_everything(int(seed))
    log = LightningLog(logdir, name="my_classifier", metric="accuracy", target=0.9, higher_is_better=True, runs=3)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        callbacks=[log], max_epochs=20, devices=devices, logger=False, enable_checkpointing=False
    )
    trainer.fit(
        Classifier(), DataLoader(examples(500, seed=1), 16, shuffle=True), DataLoader(examples(256, seed=2), 64)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
