"""Tests datasets that hold something which training updates, and similar ones whose state stays the same."""

import pytest
from watched_scripts import finding_about

from loadertune.results import Settings

SCRIPT = """\
import collections, copy, functools, torch
model = torch.nn.Sequential(collections.OrderedDict(body=torch.nn.Linear(2, 2), head=torch.nn.Linear(2, 2)))
teacher, replay = copy.deepcopy(model), collections.deque([torch.ones(2)])
class Agent:
    def __init__(self, net): self.net = net
    def act(self, state): return self.net(state)
def using(policy): return lambda state: policy(state)
def apply(net, state): return net(state)
def from_the_global(state): return model(state)
def from_the_replay(state): return replay[-1]
def average(source, target):
    for new, old in zip(source.parameters(), target.parameters()): old.data.lerp_(new.data, 0.5)
class Part:
    def __init__(self, whole): self.whole = whole
    def __call__(self, state): return self.whole.body(state)
class Rollouts(torch.utils.data.Dataset):
    def __init__(self, act): self.act, self.unused = act, model
    def __len__(self): return 64
    @torch.no_grad()
    def __getitem__(self, i): return self.act(torch.ones(2))
{set_up}
loader = torch.utils.data.DataLoader(Rollouts({act}), 4)
optimizer = torch.optim.SGD(model.parameters(), {rate})
for epoch in range(EPOCHS):
    {between}
    for states in loader:
        model(states).sum().backward()
        step()
        optimizer.step()
        {within}
"""
RESTARTING = Settings(1, "fork")
PERSISTENT = Settings(1, "fork", persistent_workers=True)
FROZEN_BODY = "model.body.requires_grad_(False)"


def finding_with(folder, act, set_up="", between="pass", within="pass", rate=0.1):
    """Run SCRIPT with these parts filled in, and return the finding about its dataset, if any.

    `act` is what the dataset calls for each sample. `between` runs between epochs, and `within` in each step.
    """
    text = SCRIPT.format(act=act, set_up=set_up, between=between, within=within, rate=rate)
    return finding_about(text, folder, epochs=2)


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ({"act": "model"}, "act"),
        ({"act": "model", "rate": 0.0}, "act"),
        ({"act": "model.head"}, "act"),
        ({"act": "model.forward"}, "act"),
        ({"act": "Agent(model).act"}, "act.net"),
        ({"act": "using(model)"}, "policy"),
        ({"act": "functools.partial(apply, model)"}, "act"),
        ({"act": "from_the_global"}, "model"),
        ({"act": "Part(model)"}, "act.whole.body"),
        ({"act": "teacher", "within": "average(model, teacher)"}, "act"),
        ({"act": "teacher", "within": "if epoch > 9: average(model, teacher)"}, "act"),
        ({"act": "teacher", "within": "if epoch > 9: teacher.load_state_dict(model.state_dict())"}, "act"),
        (
            {"act": "teacher", "within": "torch._foreach_mul_([p.data for p in teacher.parameters()], 2)"},
            "act",
        ),
        ({"act": "from_the_replay", "within": "replay.append(states[0])"}, "replay"),
        ({"act": "from_the_replay", "within": "if epoch > 9: replay.append(states[0])"}, "replay"),
        (
            {"act": "model.body", "set_up": FROZEN_BODY, "between": "if epoch > 9: model.requires_grad_()"},
            "act",
        ),
    ],
)
def test_what_changes_at_every_step_rules_out_workers(parts, name, tmp_path):
    finding = finding_with(tmp_path, **parts)
    assert f"`{name}`" in finding.message
    assert "train.py:" in finding.message
    assert finding.rules_out(RESTARTING)


@pytest.mark.parametrize(
    "between",
    ["if epoch > 9: teacher.load_state_dict(model.state_dict())", "if epoch > 9: average(model, teacher)"],
)
def test_a_teacher_that_changes_between_epochs_needs_only_workers_that_restart(between, tmp_path):
    finding = finding_with(tmp_path, "teacher", between=between)
    assert finding.rules_out(PERSISTENT)
    assert not finding.rules_out(RESTARTING)


@pytest.mark.parametrize(
    "parts",
    [
        {"act": "torch.relu"},
        {"act": "teacher"},
        {"act": "teacher", "between": "teacher.eval(); teacher.requires_grad_(False)"},
        {"act": "teacher", "within": "if epoch > 9: average(teacher, model)"},
        {"act": "model", "set_up": "model.share_memory()"},
        {"act": "teacher", "set_up": "teacher.share_memory()", "within": "average(model, teacher)"},
        {"act": "model.body", "set_up": FROZEN_BODY},
        {"act": "Part(model)", "set_up": FROZEN_BODY},
    ],
)
def test_a_model_that_is_unused_frozen_or_shared_keeps_its_workers(parts, tmp_path):
    assert finding_with(tmp_path, **parts) is None


CLOSURE = """\
import torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, transform): self.transform = transform
    def __len__(self): return 64
    def __getitem__(self, i): return self.transform(i)
def main():
    scale = 1
    loader = torch.utils.data.DataLoader(Rows(lambda row: row * scale), 4)
    for epoch in range(EPOCHS):
        if epoch > 9: scale = 2
        for rows in loader: step()
main()
"""


def test_a_late_change_to_a_variable_of_a_closure_is_found(tmp_path):
    finding = finding_about(CLOSURE, tmp_path, epochs=1)
    assert finding.message.startswith("train.py:10 changes `scale`")


CALLBACKS = """\
import torch
class Rows(torch.utils.data.Dataset):
    size = 1
    def __len__(self): return 64
    def __getitem__(self, i): return i * self.size
class Growing:
    def __init__(self, rows): self.rows, self.size = rows, 0
    def on_train_batch_end(self, number):
        if number > 99: {statement}
rows = Rows()
callback = Growing(rows)
for batch in torch.utils.data.DataLoader(rows, 4): step()
"""


def test_a_callback_that_changes_its_dataset_after_a_batch_rules_out_workers(tmp_path):
    text = CALLBACKS.format(statement="self.rows.size = 2")
    finding = finding_about(text, tmp_path, epochs=1, framework_runs_loop=True)
    assert finding.rules_out(RESTARTING)


def test_a_callback_may_change_its_own_attribute_of_the_same_name(tmp_path):
    text = CALLBACKS.format(statement="self.size = 2")
    assert finding_about(text, tmp_path, epochs=1, framework_runs_loop=True) is None
