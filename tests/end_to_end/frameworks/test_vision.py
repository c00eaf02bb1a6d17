"""The real timm and Ultralytics loaders, on generated pictures."""

import shutil

import numpy as np
import pytest
from helpers import codes, contents, linux_only, run_script, tuned
from PIL import Image
from round_trip import assert_every_way_keeps_the_promise

pytestmark = [pytest.mark.vision, linux_only]

LOOP = """
import time, torch
def main():
    loader = make_loader()
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for epoch in range(30):
        for batch in loader:
            weight.sum().backward()
            optimizer.step()
            time.sleep(0.02)
    print(loader.num_workers, "workers trained")
if __name__ == "__main__":
    main()
"""
TIMM = """
from timm.data import create_dataset, create_transform
from timm.data.loader import MultiEpochsDataLoader
def make_loader():
    pictures = create_dataset("", "images")
    pictures.transform = create_transform(64, is_training=True)
    return MultiEpochsDataLoader(pictures, batch_size=8, shuffle=True, num_workers=0)
"""
ULTRALYTICS = """
from ultralytics.data import YOLODataset
from ultralytics.data.build import InfiniteDataLoader
def make_loader():
    pictures = YOLODataset("images/train", data={"names": {0: "a"}, "channels": 3}, imgsz=64, augment=False)
    return InfiniteDataLoader(pictures, 8, True, collate_fn=pictures.collate_fn, num_workers=0)
"""


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """Returns a folder with 96 pictures and their labels, laid out as timm and Ultralytics expect."""
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
    noise = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (tmp_path / kind / "train").mkdir(parents=True)
    for number in range(96):
        picture = Image.fromarray(noise.integers(0, 255, (60, 80, 3), dtype=np.uint8)).resize((800, 600))
        picture.save(tmp_path / "images" / "train" / f"{number}.jpg")
        (tmp_path / "labels" / "train" / f"{number}.txt").write_text("0 0.5 0.5 0.3 0.3")
    return tmp_path


@pytest.mark.parametrize("library", [TIMM, ULTRALYTICS], ids=["timm", "ultralytics"])
def test_a_librarys_loader_gets_workers_on_real_steps_and_the_answer_pastes(
    library, folder, tmp_path_factory
):
    script = folder / "train.py"
    script.write_text(library + LOOP)
    before = contents(folder)
    done, result = tuned(
        tmp_path_factory.mktemp("result"), "run", "--contexts", "fork", "train.py", cwd=folder
    )
    workers = result.recommendation.settings.num_workers
    assert contents(folder) == before
    assert "keeps-workers" in codes(result)
    assert workers > 0
    assert result.gain.real_steps is True
    assert result.data_check == "passed"
    script.write_text(done.stdout + library.replace("num_workers=0", "**loader_kwargs") + LOOP)
    assert f"{workers} workers trained" in run_script(script)


CREATE_LOADER = """
import argparse
from timm.data import create_dataset, create_loader
parser = argparse.ArgumentParser()
parser.add_argument("-j", "--workers", type=int, default=1)
def make_loader():
    pictures, workers = create_dataset("", "images", "train"), parser.parse_args().workers
    return create_loader(pictures, (3, 64, 64), 8, use_prefetcher=False, num_workers=workers)
"""
YOLO = """
from ultralytics import YOLO
if __name__ == "__main__":
    model = YOLO("yolov8n.yaml")
    model.train(data="data.yaml", epochs=6, imgsz=32, batch=8, val=False, plots=False, close_mosaic=2)
"""


@pytest.mark.parametrize("program", [CREATE_LOADER + LOOP, YOLO], ids=["timm", "ultralytics"])
def test_a_loader_built_inside_the_library_gets_its_answer_every_way(program, folder, tmp_path_factory):
    """Decoding is made to sleep, so that more workers pay even on a machine with few cores."""
    slow = "import time, cv2, PIL.Image\n"
    for reader in ("cv2.imdecode", "PIL.Image.open"):
        slow += f"{reader} = (lambda read: lambda *a, **k: time.sleep(0.01) or read(*a, **k))({reader})\n"
    (folder / "train.py").write_text(slow + program)
    for kind in ("images", "labels"):
        shutil.copytree(folder / kind / "train", folder / kind / "val", ignore=shutil.ignore_patterns("??.*"))
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: {0: a}\n")
    ways = tmp_path_factory.mktemp("ways")
    flags = ("--contexts", "fork", "--max-workers", "4")
    assert_every_way_keeps_the_promise(folder, ways, "train.py", flags=flags, same_sums=program != YOLO)
