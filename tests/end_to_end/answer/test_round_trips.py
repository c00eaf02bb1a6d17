"""Each of tests/scripts is tuned, and then trained to its end by `exec`, by `apply` and by its own flag."""

import shutil

import pytest
from helpers import ROOT, linux_only
from round_trip import assert_every_way_keeps_the_promise

pytestmark = [pytest.mark.long, linux_only]
QUICK = "--max-workers", "4", "--contexts", "fork"
AN_OPTION = {'"--token")': '"--token"), parser.add_argument("-j", "--workers", type=int, default=1)'}
A_FIELD = {
    "import Trainer,": "import HfArgumentParser, Trainer,",
    "arguments = TrainingArguments(": "str.format(",
    " arguments, c": " *HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(), c",
}


@pytest.mark.parametrize(
    ("command", "changes", "flag"),
    [
        ("plain.py --epochs 8", {}, None),
        ("plain.py --epochs 8", AN_OPTION | {"num_workers=1": "num_workers=options.workers"}, "-j"),
        ("habits.py validates", {}, None),
        ("habits.py own-iterator same-line", {}, None),
        ("with_accelerate.py", {}, None),
        (
            "with_hydra.py +lr=0.1 +data.num_workers=0",
            {"num_workers=0": "num_workers=config.data.num_workers"},
            "data.",
        ),
        ("with_lightning.py", {}, None),
        ("with_pyg.py", {}, None),
        ("with_trainer.py", {}, None),
        (
            "with_trainer.py --output_dir out --num_train_epochs 6 --eval_strategy epoch",
            A_FIELD,
            "--dataloader_num_workers",
        ),
    ],
)
def test_it_trains_with_the_promised_settings_and_the_same_data(
    command, changes, flag, tmp_path, tmp_path_factory
):
    name, *arguments = command.split()
    for needed in {name, "plain.py", "telling.py"}:
        shutil.copy(ROOT / "tests" / "scripts" / needed, tmp_path)
    for old, new in changes.items():
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    result = assert_every_way_keeps_the_promise(
        tmp_path, tmp_path_factory.mktemp("ways"), name, *arguments, flags=QUICK
    )
    if flag is None:
        assert result.shortcut is None
    else:
        assert result.shortcut.arguments[0].startswith(flag)
