"""Scripts that do not train, or that load data on one rank only. `python jobs.py JOB` runs one of them."""

import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset


class Rows(Dataset):
    def __init__(self, count, seconds=0.0):
        self.count = count
        self.seconds = seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((4,), index / self.count)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Rows(4000).__getitem__, range(4000))


model = torch.nn.Linear(4, 1)


def embed(loader):
    """Runs the model on every batch without gradients, and returns all the outputs."""
    with torch.inference_mode():
        return torch.cat([model(batch) for batch in loader])


def two_splits():
    """An inference job that reads two loaders once each, and saves a result."""
    queries = embed(DataLoader(Rows(1600, 0.004), 4))
    gallery = embed(DataLoader(Rows(3200, 0.004), 4))
    torch.save(queries @ gallery.T, "scores.pt")


def uploads():
    """An inference job that sends each batch's output to the local port in the script's second argument."""
    for batch in DataLoader(Rows(400), 4):
        with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as server:
            server.sendall(model(batch).detach().numpy().tobytes())


def statistics_first():
    """Counts the samples in one whole pass, and then trains on that many.

    The call of `backward` is disguised, so nothing in the source shows that training follows the first pass.
    """
    count = sum(len(batch) for batch in DataLoader(Rows(400), 4))
    Path("count.txt").write_text(str(count))
    for batch in DataLoader(Rows(count), 4, shuffle=True):
        getattr(model(batch).sum(), "back" + "ward")()


def validates_within_epochs():
    """Trains for one epoch, and builds and reads a new validation loader every 50 steps."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(DataLoader(Rows(4000), 4), start=1):
        model(batch).sum().backward()
        optimizer.step()
        if step % 50 == 0:
            embed(DataLoader(Rows(400, 0.004), 4))


def gathers():
    """A distributed inference job, whose ranks exchange their outputs after each batch."""
    dist.init_process_group("gloo")
    rows = Rows(4000, 0.001 * dist.get_rank())
    for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False)):
        dist.all_reduce(model(batch).detach())


def broadcasts():
    """Trains on several ranks, of which only rank 0 reads the loader and sends each batch to the others."""
    dist.init_process_group("gloo")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = iter(DataLoader(Rows(4000), 4))
    for _ in range(1000):
        batch = next(batches) if dist.get_rank() == 0 else torch.empty(4, 4)
        dist.broadcast(batch, 0)
        model(batch).sum().backward()
        optimizer.step()


def embeds_on_one_rank():
    """A distributed job in which rank 0 does inference while the others wait."""
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        embed(DataLoader(Rows(4000), 4))
    dist.barrier()


def dispatches():
    """Trains on a stream with Accelerate, which then reads it on one rank and sends out the batches."""
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    shared, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Stream(), 4))
    for batch in loader:
        accelerator.backward(shared(batch).sum())
        optimizer.step()


def accumulates_with_accelerate():
    """Trains for 200 updates of four batches each with Accelerate, and validates after every tenth."""
    import accelerate

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loaders = DataLoader(Rows(400), 4, shuffle=True), DataLoader(Rows(80), 4)
    shared, optimizer, training, validation = accelerator.prepare(model, optimizer, *loaders)
    updates = 0
    for _ in range(100):
        for batch in training:
            with accelerator.accumulate(shared):
                accelerator.backward(shared(batch).sum())
                optimizer.step()
            if accelerator.sync_gradients:
                updates += 1
                if updates % 10 == 0:
                    embed(validation)
            if updates >= 200:
                return


def with_lightning(method, **limits):
    """Calls the Lightning Trainer's "fit", "test" or "predict". `limits` go to the Trainer."""
    import lightning
    from with_lightning import Model

    class Predicting(Model):
        predict_step = test_step = Model.training_step

    trainer = lightning.Trainer(logger=False, enable_checkpointing=False, max_epochs=4, **limits)
    loaders = [DataLoader(Rows(2000, 0.004), 4)]
    if method == "fit":
        loaders.append(DataLoader(Rows(400), 4))
    getattr(trainer, method)(Predicting(), *loaders)


def make_trainer(rows, **fields):
    """Returns a Hugging Face Trainer that trains on `rows`. `fields` go to its TrainingArguments."""
    from transformers import Trainer, TrainingArguments
    from with_trainer import Model, collate

    arguments = TrainingArguments("out", report_to=[], use_cpu=True, **fields)
    return Trainer(Model(4, 1), arguments, collate, rows, Rows(80))


if __name__ == "__main__":
    job = sys.argv[1]
    if job == "lightning-predict":
        with_lightning("predict")
    elif job == "lightning-test":
        with_lightning("test", limit_test_batches=0.5)
    elif job == "lightning-fit":
        with_lightning("fit", val_check_interval=150, limit_val_batches=10)
    elif job == "lightning-rarely":
        with_lightning("fit", check_val_every_n_epoch=2, num_sanity_val_steps=0)
    elif job == "trainer-predict":
        make_trainer(None).predict(Rows(4000, 0.004))
    elif job == "trainer-steps":
        make_trainer(Rows(800), max_steps=400, eval_strategy="steps", eval_steps=20).train()
    elif job == "trainer-stream":
        make_trainer(Stream(), max_steps=100).train()
    else:
        globals()[job]()
