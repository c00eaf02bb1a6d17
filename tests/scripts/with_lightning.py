"""A training script that uses Lightning, whose data module builds its loaders."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from plain import Slow
from torch.utils.data import DataLoader


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.rows = Slow(256)

    def val_dataloader(self):
        return DataLoader(Slow(64), batch_size=8)

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=8, shuffle=True, num_workers=0)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, number):
        return self.layer(batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    lightning.seed_everything(0, workers=True)
    saving = ModelCheckpoint(".", "checkpoint", save_on_exception=True, enable_version_counter=False)
    saving.FILE_EXTENSION = ".pt"
    lightning.Trainer(max_epochs=6, callbacks=[saving], logger=False).fit(Model(), Data())
    print("trained")
