"""A training script that uses the Hugging Face Trainer, which builds the loaders itself."""

import time

import torch
from plain import Slow
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, rows):
        time.sleep(0.01)
        return {"loss": super().forward(rows).square().mean()}


def collate(rows):
    return {"rows": torch.stack(rows)}


def make_trainer():
    arguments = TrainingArguments(
        "out",
        dataloader_num_workers=0,
        num_train_epochs=6,
        eval_strategy="epoch",
        gradient_accumulation_steps=4,
        report_to=[],
    )
    return Trainer(Model(4, 1), arguments, collate, Slow(256), Slow(64))


if __name__ == "__main__":
    trainer = make_trainer()
    try:
        trainer.train()
    finally:
        torch.save(trainer.model.state_dict(), "checkpoint.pt")
    print("trained")
