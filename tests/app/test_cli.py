import re
import subprocess
import sys

import pytest

from mmproc import cli
from support import TINY_MODEL, public

CONFIG = """
dataset_config:
  photos:
    annotations: {train: train.jsonl}
    processors:
      resize: {type: torchvision_transforms, params: {transforms: [{type: Resize, params: [[8, 6]]}, ToTensor]}}
"""


@pytest.fixture
def mmproc(monkeypatch, capsys):
    """Runs the command, and returns its exit status and what it printed."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["mmproc", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def config(photos):
    (photos / "c.yaml").write_text(CONFIG)
    return photos / "c.yaml"


def test_help_does_not_import_torch(tmp_path):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mmproc", "--help"], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 0 and "demo" in result.stdout
    assert "typer" in result.stderr and not re.search(r"\| +(torch|numpy)\b", result.stderr)


def test_the_demo_leaves_a_config_that_runs(mmproc, tmp_path):
    status, output = mmproc("demo", "--out", tmp_path / "demo")
    assert status == 0
    for pattern in (r"image +\[64, 3, 224, 224\] +float32", r"text +\[64, 16\]", r"words +\[64\]", "samples/s"):
        assert re.search(pattern, output)
    assert mmproc("run", tmp_path / "demo" / "demo.yaml")[0] == 0
    assert mmproc("demo", "--out", tmp_path / "demo") == (
        1,
        f"Error: --out: {tmp_path}/demo is not empty. Name a new folder.\n",
    )


def test_run_with_the_shipped_coco_config(mmproc):
    overrides = [
        f"data_dir={public('captions')}",
        "annotations.train=captions.json",
        "images.train=images",
        f"processors.text_processor.params.model_file={TINY_MODEL}",
    ]
    status, output = mmproc("run", "coco_captions", *(f"dataset_config.coco_captions.{text}" for text in overrides))
    assert status == 0 and "read 730, kept 730" in output and re.search(r"image +\[64, 3, 224, 224\]", output)


def test_profile_shows_the_plan_and_each_stage(mmproc, config):
    status, output = mmproc("profile", config)
    assert status == 0 and "fused: Resize, ToTensor" in output and "2 threads, because" in output
    assert re.search(r"resize +[\d,.]+ +\d+%", output) and "reading records" in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--split", "val"], "dataset_config.photos.annotations: there is no split 'val'"),
        (["--dataset", "photo"], "Did you mean 'photos'"),
        (["dataset_config.photos.processors.resize.params.fuze=false"], "Did you mean 'fuse'"),
        (
            ["dataset_config.photos.processors.f={type: fail_at, params: {id: 2, error: KeyError}}"],
            "stage 'f', sample 2",
        ),
    ],
)
def test_a_failure_is_a_message_without_a_traceback(mmproc, config, args, message):
    status, output = mmproc("run", config, *args)
    assert status == 1 and message in output and "Traceback" not in output
