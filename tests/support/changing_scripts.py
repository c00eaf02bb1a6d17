"""Holds the source of test scripts whose training loop may change the dataset.

HEAD defines a dataset and many ways to change it. LOOP is a training loop with two gaps for a test to fill:
one between epochs, and one within an epoch.
"""

HEAD = """\
import argparse, copy, time, torch
SCALE = 1
MODE, LATE = 'plain', {'size': 16}
class Resize:
    def __init__(self): self.size = 8
    def __call__(self, row): return torch.ones(self.size) * SCALE
    def grow(self): self.size *= 2
    @property
    def side(self): return self.size
    @side.setter
    def side(self, side): self.size = side
class Meter:
    def update(self, **values):
        self.size = 1
        for name, value in values.items(): setattr(self, name, value)
class Scheduler:
    def __init__(self, data): self.data = data
    def step(self): self.data.steps[0].size += 1
class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.steps, self.labels, self.name = [Resize()], list(range(128)), "photos"
        self.config = {"gain": 1, "step": 0}
        self.level, self.cache, self.reads = torch.tensor(0).share_memory_(), {}, 0
    def __len__(self): return 128
    def __getitem__(self, i):
        time.sleep(0.002)
        self.reads += 1
        self.cache[i] = i
        return self.steps[0](i) * self.config["gain"] + self.level, self.labels[i]
    def harden(self): self.steps[0].grow()
    def configure(self, **values): vars(self.steps[0]).update(values)
    def set_level(self, level): self.level += level
    def twin(self):
        twin = copy.deepcopy(self)
        twin.labels = []
        return twin
    def describe(self): return f"{self.name} {len(self.labels)}"
def schedule(loader, size): loader.dataset.steps[0].size = size
def refresh(table, label): table[:] = [label] * 128
def adapt(epoch):
    if epoch > 9: photos.steps[0].size += 1
def assign(thing, values):
    for name in values: setattr(thing, name, values[name])
def rescale():
    global SCALE
    SCALE = 2
args, photos = argparse.Namespace(size=1, relabels=False), Photos()
meter, scheduler, model = Meter(), Scheduler(photos), torch.nn.Linear(1, 1)
photos.steps[0].size = 4
config, labels_now = photos.config, photos.labels
loader = torch.utils.data.DataLoader(photos, 8, num_workers=0)
"""
LOOP = """\
for epoch in range(EPOCHS):
    {between}
    for images, labels in loader:
        step()
        {within}
"""
