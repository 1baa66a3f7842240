"""Batches against one call of the library."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from mmproc import ConfigError, DataError, build_loader, build_processor, load_bundle, save_bundle
from mmproc.datasets import Collator
from support import WORDS, assert_same, chain, dataset_of, noise, public, spec
from support.pretrained import CHAT_FAMILIES, library, processor, saved, tokenizer

SHAPES = [(333, 500), (500, 281), (64, 64), (9, 400), (301, 17), (1, 1), (97, 96), (32, 33)]


def opened(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Real photos in many shapes, with one that is grey, one that is stored on its side, and a PNG."""
    folder, photos = tmp_path_factory.mktemp("photos"), sorted(public("captions/images").glob("*.jpg"))
    for number, (shape, photo) in enumerate(zip(SHAPES, photos, strict=False)):
        image, exif = opened(photo).resize(shape[::-1]), Image.Exif()
        exif[0x112] = 6 if number == 1 else 1
        image.convert("L" if number == 2 else "RGB").save(
            folder / f"{number}.{'png' if number == 6 else 'jpg'}", exif=exif
        )
    return sorted(map(str, folder.iterdir()))


def texts(count):
    return [" ".join(WORDS[: 1 + n * 5 % 7]) for n in range(count)]


def dataset(records, model, before=None, **params):
    fields = {key: {"dtype": key} if key in ("image", "images") else key for key in records[0]}
    return dataset_of(
        records, fields=fields, processors=(before or {}) | {"hf": spec("hf_processor", model=model, **params)}
    )


def one_call(reference, records, **options):
    given = {"text": [record["text"] for record in records]} if "text" in records[0] else {}
    if "image" in records[0]:
        given["images"] = [opened(record["image"]) for record in records]
    elif any(record.get("images") for record in records):
        given["images"] = [list(map(opened, record["images"])) for record in records]
    return dict(reference(**given, return_tensors="pt", **({"padding": True} if "text" in given else {}) | options))


def assert_batches(data, reference, records, size, workers=0, **options):
    batches = list(build_loader(data, size, num_workers=workers))
    assert len(batches) == -(-len(records) // size)
    for number, batch in enumerate(batches):
        assert all(type(value) is torch.Tensor for value in batch.values())
        assert_same(batch, one_call(reference, records[number * size : (number + 1) * size], **options), 1e-6)


def with_marks(reference, files):
    lists = [files[:1], [], files[1:4], files[4:5], [], [], files[5:], files[2:3]]
    return [
        {"text": f"{text}{reference.image_token} and" * len(own) + text, "images": own}
        for text, own in zip(texts(8), lists, strict=True)
    ]


@pytest.mark.parametrize("family", ["clip", "siglip", "blip", "vit", "dinov2", *CHAT_FAMILIES])
def test_each_family_gives_the_librarys_batch(family, files, tmp_path):
    reference = processor(family, "Pil")
    if family in CHAT_FAMILIES:
        records = with_marks(reference, files)
    else:
        records = [
            {"image": file} | ({} if family in ("vit", "dinov2") else {"text": text})
            for file, text in zip(files, texts(8), strict=True)
        ]
    data = dataset(records, saved(tmp_path, family))
    assert "fused: " in str(data.pipeline)
    for size, workers in ((2, 0), (5, 2)):
        assert_batches(data, reference, records, size, workers)
    assert_same(next(iter(DataLoader(data, 3, collate_fn=Collator(data)))), one_call(reference, records[:3]), 1e-6)
    plain = dataset(records[:4], saved(tmp_path, family), fuse=False)
    assert "library's own code" in str(plain.pipeline) and "once for each batch" not in str(plain.pipeline)
    assert_batches(plain, processor(family), records[:4], 4)


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [
        ("google/siglip-base-patch16-224", True),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", True),
        ("facebook/dinov2-small", True),
        ("google/vit-base-patch16-224", True),
        ("facebook/detr-resnet-50", False),
        ("microsoft/resnet-50", False),
    ],
)
def test_published_processors(name, is_fused, files):
    reference = library().AutoProcessor.from_pretrained(name, **{"backend": "pil"} if is_fused else {})
    records = [{"image": file} for file in files[:3]]
    if "siglip" in name:
        records = [record | {"text": text} for record, text in zip(records, texts(3), strict=True)]
    if "SmolVLM" in name:
        records = [{"text": "<image>What?", "images": files[:1]}, {"text": "Hi", "images": []}]
    data = dataset(records, name)
    assert ("fused: " in str(data.pipeline)) == is_fused
    assert_batches(data, reference, records, 3)


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({}, {}),
        ({"max_length": 4}, {"max_length": 4, "truncation": True}),
        ({"max_length": 9, "padding": "max_length"}, {"max_length": 9, "truncation": True, "padding": "max_length"}),
        ({"padding_side": "left"}, {"padding_side": "left"}),
    ],
)
def test_a_tokenizer_alone(params, options):
    records, name = [{"text": text} for text in ["", *texts(6)]], "google-bert/bert-base-uncased"
    assert_batches(
        dataset(records, name, **params), library().AutoTokenizer.from_pretrained(name), records, 4, **options
    )


@pytest.mark.parametrize(
    ("name", "options"), [("openai/whisper-tiny", {}), ("facebook/wav2vec2-base-960h", {"padding": True})]
)
def test_audio(name, options):
    waves = [np.random.default_rng(n).uniform(-0.2, 0.5, 3000 * n).astype(np.float32) for n in (1, 3, 2)]
    [batch] = build_loader(dataset([{"audio": torch.from_numpy(wave)[None]} for wave in waves], name), 3)
    expected = library().AutoFeatureExtractor.from_pretrained(name)(
        waves, sampling_rate=16000, return_tensors="pt", **options
    )
    assert_same(batch, dict(expected), 1e-5)
    with pytest.raises(DataError, match="8000 samples a second"):
        build_processor(spec("hf_processor", model=name))({"audio": {"array": waves[0], "sampling_rate": 8000}})


def test_video(tmp_path):
    clips = [torch.randint(256, (frames, 3, 60, 90), dtype=torch.uint8) for frames in (2, 6)]
    records = [{"text": f"<|video_pad|>{text}", "video": clip} for text, clip in zip(texts(2), clips, strict=True)]
    [batch] = build_loader(dataset(records, saved(tmp_path, "qwen2_vl")), 2)
    expected = processor("qwen2_vl")(
        text=[each["text"] for each in records], videos=clips, padding=True, return_tensors="pt"
    )
    assert_same(batch, dict(expected))


@pytest.mark.parametrize("key", ["image", "images"])
def test_augmentation_comes_first_and_lengths_follow_it(key, files, tmp_path):
    records = [{"text": "<|image_pad|>", key: file} for file in files[:2] * 4]
    steps = {"crop": chain(spec("RandomResize", min_size=28, max_size=120), "RandomInvert")}
    data, reference = dataset(records, saved(tmp_path, "qwen2_vl"), steps), processor("qwen2_vl", "Pil")
    augmented = dataset_of(records, fields={key: {"dtype": key}}, processors=steps)
    for index in range(4):
        expected = reference(text="<|image_pad|>", images=augmented[index][key], return_tensors="pt")
        assert_same(data[index].pixel_values, expected["pixel_values"], 1e-6)
    loader = build_loader(data, bucket_by="input_ids", max_tokens=30, shuffle=True)
    assert all(batch.input_ids.numel() <= 30 for _ in range(3) for batch in loader)
    with pytest.raises(DataError, match="scale a second time"):
        dataset(records, saved(tmp_path, "qwen2_vl"), {"crop": chain("ToTensor")})[0]


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "setting 'do_pan_and_scan'"),
        ("clip", {"sharpen": 2}, "setting 'sharpen'"),
        ("clip", {"crop_size": {"height": 48, "width": 48}}, "setting 'crop_size'"),
        ("clip", {"do_resize": False}, "setting 'do_resize'"),
    ],
)
def test_an_unknown_setting_takes_the_librarys_path(family, options, reason, files, tmp_path):
    records = [{"text": "<start_of_image>", "images": [file]} for file in files[:2]]
    data = dataset(records, saved(tmp_path, family, **options))
    assert reason in str(data.pipeline)
    assert_batches(data, processor(family, **options), records, 2)


def test_a_subclass_another_version_or_another_result_takes_the_librarys_path(tmp_path, monkeypatch):
    t, folder, picture = library(), saved(tmp_path, "clip"), noise(50, 40)

    class Brighter(t.CLIPImageProcessorPil):
        def rescale(self, image, scale, **options):
            return super().rescale(image, 2 * scale, **options)

    ours = build_processor(spec("hf_processor", model=folder))
    ours.processor.image_processor = Brighter()
    assert "Brighter is not one of the library's" in str(ours.plan)
    assert_same(ours({"image": picture})["pixel_values"], Brighter()(picture, return_tensors="pt")["pixel_values"][0])
    monkeypatch.setattr(t.CLIPImageProcessorPil, "center_crop", lambda self, image, size: image[:, :32, :32])
    assert "another 'pixel_values'" in str(build_processor(spec("hf_processor", model=folder)).plan)
    monkeypatch.setattr(t, "__version__", "5.99.0")
    assert "not tested with transformers 5.99" in str(build_processor(spec("hf_processor", model=folder)).plan)


def test_an_edited_setting_is_followed_also_in_a_copy(tmp_path):
    ours = build_processor(spec("hf_processor", model=saved(tmp_path, "vit")))
    ours.processor.image_mean = [0.0, 0.0, 0.0]
    assert pickle.loads(pickle.dumps(ours))({"image": noise(9, 9)})["pixel_values"].min() >= 0


def test_bad_samples_are_named_or_skipped(files, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(Path(files[0]).read_bytes()[:2000])
    records = [
        {"text": "<|image_pad|>", "images": own} for own in (files[:1], [str(tmp_path / "cut.jpg")], [], files[1:2])
    ]
    entry = {"fields": {"text": "text", "images": {"dtype": "images"}}}
    entry["processors"] = {"hf": spec("hf_processor", model=saved(tmp_path, "qwen2_vl"))}
    with pytest.raises(DataError, match=r"sample 1.*cut\.jpg"):
        list(build_loader(dataset_of(records, **entry), 2))
    loader = build_loader(dataset_of(records, on_error="skip", **entry), 4)
    assert_same(list(loader), [one_call(processor("qwen2_vl", "Pil"), records[::3])], 1e-6)
    assert loader.stats.skipped == {"damaged image": 1, "marks and pictures differ": 1}


def test_code_from_a_model_runs_only_if_the_config_and_the_bundles_caller_allow_it(tmp_path):
    folder, sign = tmp_path / "model", tmp_path / "ran"
    tokenizer().save_pretrained(folder)
    code = (
        f"import transformers\nopen({str(sign)!r}, 'w').close()\nclass Own(transformers.PreTrainedTokenizerFast): ...\n"
    )
    (folder / "own.py").write_text(code)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for params in ({}, {"options": {"trust_remote_code": True}}):
        with pytest.raises(ConfigError):
            dataset([{"text": "a"}], str(folder), **params)
    assert not sign.exists()
    data = dataset([{"text": "a"}], str(folder), trust_remote_code=True)
    save_bundle(data, tmp_path / "bundle")
    sign.unlink()
    with pytest.raises(ConfigError, match="would run code from the bundle"):
        load_bundle(tmp_path / "bundle")
    assert not sign.exists()
    assert_same(load_bundle(tmp_path / "bundle", trust_remote_code=True)({"text": "a"}), data[0])


@pytest.mark.parametrize(("part", "key"), [("tokenizer", "input_ids"), ("image_processor", "pixel_values")])
def test_a_part_of_a_processor_that_was_saved_alone(part, key, tmp_path):
    whole = library().AutoProcessor.from_pretrained(saved(tmp_path, "clip"))
    getattr(whole, part).save_pretrained(tmp_path / "part")
    item = {"text": "a cat", "image": noise(40, 50)}
    alone, together = (build_processor(spec("hf_processor", model=str(tmp_path / name))) for name in ("part", "clip"))
    assert_same(alone(item)[key], together(item)[key])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["PaliGemma", "Donut", "Blip2", "LlavaOnevision"])
def test_processors_with_ways_of_their_own(family, side, files, tmp_path):
    t, words, square = library(), tokenizer(padding_side=side), {"size": {"height": 32, "width": 32}}
    grid = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
    reference = {
        "PaliGemma": lambda: t.PaliGemmaProcessor(t.SiglipImageProcessor(image_seq_length=2, **square), words),
        "Donut": lambda: t.DonutProcessor(t.DonutImageProcessor(**square), words),
        "Blip2": lambda: t.Blip2Processor(t.BlipImageProcessor(**square), words, num_query_tokens=4),
        "LlavaOnevision": lambda: t.LlavaOnevisionProcessor(
            t.LlavaOnevisionImageProcessor(**square, **grid),
            words,
            t.LlavaOnevisionVideoProcessor(),
            num_image_tokens=4,
        ),
    }[family]()
    reference.save_pretrained(tmp_path)
    lists = {"PaliGemma": [files[:2], files[2:3]], "LlavaOnevision": [files[:2], [], files[2:3]]}.get(
        family, [files[:1], files[1:2]]
    )
    mark, more = "<image>" * (family in ("PaliGemma", "LlavaOnevision")), {}
    records = [
        {"text": mark * len(own) + text, "images": own} for own, text in zip(lists, ["a", "!?%", "b"], strict=False)
    ]
    if family == "PaliGemma":
        more = {"suffix": ["cat", "two dogs"]}
        records = [record | {"suffix": suffix} for record, suffix in zip(records, more["suffix"], strict=True)]
    assert_batches(dataset(records, str(tmp_path), more_texts=list(more)), reference, records, 3, **more)


def test_max_length_cuts_the_text_and_not_the_audio():
    whisper = build_processor(spec("hf_processor", model="openai/whisper-tiny", max_length=6))
    result = whisper({"audio": torch.zeros(16000), "text": "one two three four five six seven"})
    assert (result["input_features"].shape, result["labels"].shape) == ((80, 3000), (6,))


def test_a_mistyped_option_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'max_pixels'"):
        build_processor(spec("hf_processor", model=saved(tmp_path, "qwen2_vl"), options={"max_pixel": 9}))
