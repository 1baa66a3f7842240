import sys
from importlib.util import find_spec

import pytest
import torch
from torchvision import transforms as v1

from mmproc import ConfigError, DataError, build_loader, build_processor, registry
from mmproc.core.errors import BadSample
from mmproc.processors import BaseProcessor
from support import NORMALIZE, assert_same, chain, dataset_of, make, spec
from support.chance import assert_follows, draws, seeded

CLIP = torch.arange(3 * 2 * 4 * 5.0).reshape(3, 2, 4, 5)
FRAMES = torch.randint(256, (6, 12, 14, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
AUDIO_STEPS = """
class Repeat:
    def __init__(self, times, mode="zeros"):
        self.times, self.mode = times, mode

    def __call__(self, audio):
        return audio.repeat(self.times) if self.mode == "tile" else None

truncate_or_pad = Resize = Repeat
"""


def video(*steps):
    return make("video_transforms", transforms=list(steps))


def test_crops_and_flips_follow_their_distributions_and_treat_frames_alike():
    crop, flip = make("video_random_crop", size=[3, 3]), make("video_random_horizontal_flip", p=0.25)
    crops = draws(900, lambda: crop(CLIP))
    assert_follows([window[0, 0, 0, 0].item() for window in crops], [0, 1, 2, 5, 6, 7])
    assert all(torch.equal(window - window[0, 0, 0, 0], CLIP[..., :3, :3]) for window in crops)
    assert_follows(draws(900, lambda: flip(CLIP)[0, 0, 0, 0].item()), {0: 0.75, 4: 0.25})


@pytest.mark.parametrize("name", ["video_center_crop", "video_random_crop"])
def test_a_crop_larger_than_the_frames_is_refused(name):
    with pytest.raises(BadSample, match="3×6 is larger than the 5×4 frames"):
        make(name, size=[6, 3])(CLIP)


def test_torchvisions_steps_give_every_frame_the_same_draw():
    jitter = spec("RandomApply", transforms=[spec("ColorJitter", brightness=0.5), "RandomVerticalFlip"])
    ours = video(
        "permute_and_rescale", {"type": "Resize", "params": [9]}, jitter, spec("RandomCrop", size=6), NORMALIZE
    )
    jitter = v1.RandomApply([v1.ColorJitter(0.5), v1.RandomVerticalFlip()])
    plain = v1.Compose([v1.Resize(9), jitter, v1.RandomCrop(6), v1.Normalize(**NORMALIZE["params"])])
    for seed in range(8):
        frames = [seeded(seed, plain, frame.permute(2, 0, 1) / 255) for frame in FRAMES]
        assert_same(seeded(seed, ours, FRAMES.numpy()), torch.stack(frames, 1), 1e-5)


def test_steps_work_in_either_kind_of_list_and_as_stages():
    steps = [spec("video_to_tensor"), {"type": "video_center_crop", "params": [[4, 6]]}]
    expected = FRAMES[:, 4:8, 4:10].permute(3, 0, 1, 2) / 255
    assert_same(video(*steps)(FRAMES), expected)
    assert_same(build_processor(chain(*steps))(FRAMES), expected)
    stages = {"first": steps[0], "second": spec("video_transforms", transforms=steps[1])}
    (batch,) = build_loader(dataset_of([{"video": FRAMES}] * 2, processors=stages), 2)
    assert_same(batch.video, torch.stack([expected] * 2))


def test_a_registered_name_wins_over_torchvisions_and_cannot_change_the_input():
    @registry.register_processor("Pad")
    class AddOne(BaseProcessor):
        def __call__(self, item):
            return {"video": item["video"].add_(1)}

    clip = CLIP.clone()
    assert_same(video("Pad")(clip), CLIP + 1)
    assert_same(clip, CLIP)


@pytest.mark.parametrize(
    ("step", "clip", "message"),
    [
        (spec("video_resize", size=4), FRAMES, "Put video_to_tensor first"),
        (spec("Resize", size=4), FRAMES, "Put video_to_tensor first"),
        (spec("video_normalize", **NORMALIZE["params"]), CLIP.byte(), "meant for 0 to 1"),
        ("video_to_tensor", FRAMES[0], "four dimensions"),
        ("video_to_tensor", FRAMES[:0], "the video is empty"),
        ("video_to_tensor", "clip.mp4", "must be a tensor"),
    ],
)
def test_wrong_clips_are_named(step, clip, message):
    with pytest.raises(DataError, match=message):
        video(step)(clip)


def test_mistakes_are_refused_when_built():
    with pytest.raises(ConfigError, match=r"transforms\.0\.params\.padding: must be two, four or six"):
        video(spec("video_pad", padding=[1, 2, 3]))
    with pytest.raises(ConfigError, match="Add `scale: true`"):
        video(spec("ToDtype", dtype="float32"), NORMALIZE)


def test_short_audio_is_followed_by_zeros():
    audio = torch.tensor([[1, 2], [3, 4]], dtype=torch.int16)
    assert_same(make("truncate_or_pad", output_size=3)(audio), torch.tensor([1, 2, 0], dtype=torch.int16))
    with pytest.raises(DataError, match=r"\[channels, samples\], not \[2\]"):
        make("truncate_or_pad", output_size=3)(audio[0])


@pytest.mark.skipif(find_spec("torchaudio") is not None, reason="torchaudio is installed")
def test_torchaudio_is_needed_only_for_names_that_nothing_else_has(tmp_path, monkeypatch):
    config = chain(spec("truncate_or_pad", output_size=2), {"type": "Repeat", "params": [2, "tile"]})
    with pytest.raises(ConfigError, match=r"transforms\.1: unknown transform 'Repeat'.*pip install torchaudio"):
        build_processor(config)

    (tmp_path / "torchaudio").mkdir()
    (tmp_path / "torchaudio" / "transforms.py").write_text(AUDIO_STEPS)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert build_processor(config)(torch.tensor([[1, 2, 3]])).tolist() == [1, 2, 1, 2]
        with pytest.raises(ConfigError, match=r"Did you mean 'Repeat'\?$"):
            build_processor(chain("Repaet"))
    finally:
        del sys.modules["torchaudio"], sys.modules["torchaudio.transforms"]
