"""Tests that each loader is planned for the passes that it really makes, however the loops are written.

A plan is a loader's passes, and the batches in each. The latter is None for a validation loader that is read
whole.
"""

import pytest
from followed_scripts import follow, plans_of

from loadertune.script.inside.rehearsal import forecast

LOADERS = """
training = DataLoader(rows(50), 2, shuffle=True)
validation = DataLoader(rows(12), 2)
"""
EVERY_TEN_STEPS = {
    "a global step": """
step = 0
for epoch in range(4):
    for batch in training:
        update(batch)
        step += 1
        if step % 10 == 0:
            evaluate(validation)
""",
    "a step that is counted first": """
step = 0
for epoch in range(4):
    for batch in training:
        step += 1
        update(batch)
        if not step % 10:
            for other in validation:
                model(other)
""",
    "a derived interval": """
def main(n_train=100, batch_size=2):
    step = 0
    for epoch in range(1, 5):
        for batch in training:
            update(batch)
            step += 1
            division = n_train // (5 * batch_size)
            if division > 0:
                if step % division == 0:
                    score = evaluate(validation)
main()
""",
    "a flag, and a function for each epoch": """
args = argparse.Namespace(epochs=4, eval_every=10)
def train_one(epoch, loader, held_out, options):
    for i, batch in enumerate(loader):
        update(batch)
        if (epoch * len(loader) + i + 1) % options.eval_every != 0:
            continue
        evaluate(held_out)
for epoch in range(args.epochs):
    train_one(epoch, training, validation, args)
""",
    "a class with a config": """
class Solver:
    def __init__(self, config):
        self.config, self.step, self.best = config, 0, 0.0
        self.loaders = {"train": training, "val": validation}
    def is_due(self):
        return self.step % self.config["eval"].get("every", 1000) == 0
    def check(self):
        if evaluate(self.loaders["val"]) > self.best:
            self.best = 1e9
    def run(self):
        for _ in range(self.config["epochs"]):
            for batch in self.loaders["train"]:
                update(batch)
                self.step += 1
                if self.is_due():
                    self.check()
Solver({"epochs": 4, "eval": {"every": 10}}).run()
""",
    "properties, and a config class of its own": """
class Config:
    entries = {"every": 10}
    def __getitem__(self, name):
        return self.entries[name]
class Solver:
    step, config = 0, Config()
    @property
    def is_due(self):
        return self.step % self.config["every"] == 0
    @property
    def held_out(self):
        return validation
solver = Solver()
for epoch in range(4):
    for batch in training:
        update(batch)
        solver.step += 1
        if solver.is_due:
            evaluate(solver.held_out)
""",
    "a library's counter": """
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
for epoch in range(4):
    for batch in training:
        update(batch)
        schedule.step()
        if schedule.last_epoch % 10 == 0:
            evaluate(validation)
""",
    "next() with a new iterator": """
batches = iter(training)
for step in range(1, 201):
    try:
        batch = next(batches)
    except StopIteration:
        batches = iter(training)
        batch = next(batches)
    update(batch)
    if step % 10 == 0:
        evaluate(validation)
""",
    "a cycling generator": """
def cycle(loader):
    while True:
        yield from loader
batches, step, limit = cycle(training), 0, 200
while step < limit:
    update(next(batches))
    step += 1
    if step % 10 == 0:
        evaluate(validation)
""",
    "a break out of two loops": """
step, until, is_over = 0, 200, False
while not is_over:
    for batch in training:
        update(batch)
        step += 1
        if step % 10 == 0:
            evaluate(validation)
        if step >= until:
            is_over = True
            break
""",
    "a step at which it is next due": """
step, due = 0, 10
for epoch in range(4):
    for batch in training:
        update(batch)
        step += 1
        if step >= due:
            due += 10
            evaluate(validation)
""",
    "accumulation, with a limit on updates": """
def main():
    updates = 0
    for epoch in range(1000):
        for i, batch in enumerate(training):
            model(batch).sum().backward()
            if (i + 1) % 2 == 0:
                optimizer.step()
                updates += 1
                if updates % 5 == 0:
                    evaluate(validation)
                if updates == 100:
                    return
main()
""",
    "early stopping": """
step, best, bad = 0, 1e9, 0
for epoch in range(4):
    for batch in training:
        update(batch)
        step += 1
        if step % 10 == 0:
            if evaluate(validation) > best:
                bad += 1
            if bad > 3:
                sys.exit()
""",
}


@pytest.fixture(autouse=True)
def short_rehearsals(monkeypatch):
    """Limit the work of each dry run of a script's loops, so that the tests are quick."""
    monkeypatch.setattr(forecast, "_FUEL", 50_000)


@pytest.mark.parametrize("shape", EVERY_TEN_STEPS)
def test_validation_every_ten_steps_is_counted(shape, tmp_path):
    assert plans_of(LOADERS + EVERY_TEN_STEPS[shape], tmp_path) == [(4, 50), (20, None)]


def test_a_condition_that_a_rehearsal_cannot_follow_is_counted_from_real_steps(tmp_path):
    body = "counter = itertools.count(1)" + EVERY_TEN_STEPS["a global step"]
    body = body.replace("step % 10", "next(counter) % 4")
    assert plans_of(LOADERS + body, tmp_path) == [(4, 50), (50, None)]


def test_validation_is_counted_even_if_the_first_is_far_off(tmp_path):
    body = EVERY_TEN_STEPS["a global step"].replace("range(4)", "range(40)").replace("% 10", "% 1000")
    assert plans_of(LOADERS + body, tmp_path) == [(40, 50), (2, None)]


def test_a_run_too_long_to_rehearse_is_counted_from_its_beginning(tmp_path):
    body = EVERY_TEN_STEPS["a global step"].replace("range(4)", "range(40_000)").replace("% 10", "% 100")
    assert plans_of(LOADERS + body, tmp_path) == [(40_000, 50), (20_000, None)]


@pytest.mark.parametrize(
    "validation",
    [
        "for i, other in enumerate(validation):\n                if i == 7: break",
        "for other in itertools.islice(validation, 8): model(other)",
        "for _, other in zip(range(8), validation): model(other)",
    ],
)
def test_validation_on_a_few_batches_is_planned_for_those(validation, tmp_path):
    body = EVERY_TEN_STEPS["a global step"].replace("evaluate(validation)", validation)
    assert plans_of(LOADERS + body, tmp_path) == [(4, 50), (20, 8)]


def test_a_validation_loader_that_is_built_when_it_is_due_is_reached(tmp_path):
    body = EVERY_TEN_STEPS["a global step"].replace("validation", "DataLoader(rows(12), 2)")
    body = "training = DataLoader(rows(50), 2)" + body.replace("% 10", "% 40")
    assert plans_of(body, tmp_path) == [(4, 50), (5, None)]


def test_a_validation_loader_that_is_built_too_late_is_named(tmp_path):
    body = EVERY_TEN_STEPS["a global step"].replace("validation", "DataLoader(rows(12), 2)")
    body = "training = DataLoader(rows(50), 2)" + body.replace("% 10", "% 190")
    found, _ = follow(body, tmp_path)
    messages = [finding.message for finding in found.training.findings]
    assert any("builds it only after 190 batches" in message for message in messages)


SHAPES = {
    "validation every fifth epoch": (
        """
for epoch in range(32):
    for batch in training:
        update(batch)
    if (epoch + 1) % 5 == 0 or epoch == 31:
        evaluate(validation)
""",
        [(32, 50), (7, None)],
    ),
    "a phase for each loader": (
        """
loaders = {"train": training, "val": validation}
for epoch in range(6):
    for phase in ["train", "val"]:
        for batch in loaders[phase]:
            if phase == "train":
                update(batch)
""",
        [(6, 50), (6, None)],
    ),
    "two optimizers": (
        """
critic = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.0)
for epoch in range(7):
    for i, batch in enumerate(training):
        critic.step()
        if i % 5 == 0:
            update(batch)
    evaluate(validation)
""",
        [(7, 50), (7, None)],
    ),
    "updates by hand": (
        """
for epoch in range(7):
    for batch in training:
        model(batch).sum().backward()
        model.weight.data -= 0 * model.weight.grad
    evaluate(validation)
""",
        [(7, 50), (7, None)],
    ),
    "updates without a backward pass": (
        """
for epoch in range(7):
    for batch in training:
        (gradient,) = torch.autograd.grad(model(batch).sum(), model.weight)
        model.weight.data -= 0 * gradient
    evaluate(validation)
""",
        [(7, 50), (7, 12)],
    ),
    "a zip, which the shorter loader ends": (
        """
for epoch in range(7):
    for first, second in zip(validation, training):
        update(first + second)
""",
        [(7, 12), (7, None)],
    ),
    "a prefetcher": (
        """
class Prefetcher:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.ahead = next(self.batches, None)
    def next(self):
        batch, self.ahead = self.ahead, next(self.batches, None)
        return batch
def train_one(loader):
    prefetcher = Prefetcher(loader)
    batch = prefetcher.next()
    while batch is not None:
        update(batch)
        batch = prefetcher.next()
for _ in range(7):
    train_one(training)
    evaluate(validation)
""",
        [(7, 50), (7, None)],
    ),
    "a logging generator": (
        """
def log_every(batches, header):
    for batch in batches:
        yield batch
for epoch in range(7):
    for i, batch in enumerate(log_every(training, "epoch")):
        update(batch)
        if i + 1 == 30:
            break
    evaluate(validation)
""",
        [(7, 30), (7, None)],
    ),
    "a variable that counts one epoch's steps": (
        """
for epoch in range(70_000):
    num_steps = len(training)
    for batch in training:
        update(batch)
    evaluate(validation)
""",
        [(70_000, 50), (70_000, None)],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_loops_get_their_real_length(shape, tmp_path):
    body, plans = SHAPES[shape]
    assert plans_of(LOADERS + body, tmp_path) == plans


def test_a_loader_that_is_rebuilt_for_each_epoch_is_planned_for_all_epochs(tmp_path):
    body = "for epoch in range(7):\n    for batch in DataLoader(rows(50), 2):\n        update(batch)"
    assert plans_of(body, tmp_path) == [(7, 50)]


@pytest.mark.parametrize("first_line", ["pass", "optimizer = torch.optim.SGD(model.parameters(), 0.0)"])
def test_the_loaders_of_one_fold_have_that_folds_epochs(first_line, tmp_path):
    body = f"""
for fold in range(5):
    {first_line}
    training = DataLoader(rows(50), 2)
    validation = DataLoader(rows(12), 2)
    for epoch in range(3):
        for batch in training:
            update(batch)
        evaluate(validation)
"""
    assert plans_of(body, tmp_path) == [(3, 50), (3, None)]


def test_a_rehearsal_calls_none_of_the_scripts_functions_and_changes_nothing(tmp_path):
    body = """
state = {"step": 0}
class Counter:
    @property
    def count(self):
        state["step"] += 1
        done.append(state["step"])
counter = Counter()
for epoch in range(4):
    for batch in training:
        update(batch)
        counter.count
"""
    _, done = follow(LOADERS + body, tmp_path)
    assert done == list(range(1, len(done) + 1))
    assert len(done) < 50


def test_two_loaders_from_one_line_each_get_their_own_passes(tmp_path):
    body = """
training = DataLoader(rows(50), 2, shuffle=True)
seen, unseen = rows(14), rows(12)
def score(data):
    evaluate(DataLoader(data, 2))
step = 0
for epoch in range(4):
    for batch in training:
        update(batch)
        step += 1
        if step % 20 == 0:
            score(seen)
            score(unseen)
"""
    passes = [passes for passes, _ in plans_of(body, tmp_path)]
    assert passes == [4, 10, 10]


@pytest.mark.parametrize("stop", ["Done", "StopIteration()", "SystemExit"])
def test_a_loop_that_ends_by_raising_has_its_real_length(stop, tmp_path):
    body = f"""
class Done(Exception):
    pass
step = 0
for epoch in range(1000):
    for batch in training:
        update(batch)
        step += 1
        if len(batch) > 99:
            raise ValueError
        if step >= 150:
            raise {stop}
"""
    training_plan = plans_of(LOADERS + body, tmp_path)[0]
    assert training_plan == (3, 50)
