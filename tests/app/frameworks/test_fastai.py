import pytest
import torch
from fastai.callback import progress, schedule  # noqa: F401 (they add to Learner)
from fastai.learner import Learner
from fastai.losses import MSELossFlat
from fastai.optimizer import SGD

from mmproc import ConfigError, DataError, build_dataset, build_loader
from mmproc.frameworks.fastai import DataLoaders
from support import spec
from support.training import Regression, task_config, trained_by_hand

FIELDS = {"x": ["x", "draws"], "y": "labels"}


def loaders(folder, entry=(), **options):
    config = task_config(folder, **dict(entry))
    train, dev = (build_dataset(config, split=split) for split in ("train", "dev"))
    return build_loader(train, 5, shuffle=True, **options), build_loader(dev, 4, **options)


def learner(folder, dls):
    return Learner(dls, Regression(), MSELossFlat(), opt_func=SGD, path=folder)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_the_weights_are_those_of_a_loop_written_by_hand(tmp_path, as_tuple):
    tuples = {"pair": spec("as_tuple", fields=["x", "draws", "labels"])}
    dls = (
        DataLoaders(*loaders(tmp_path, batch_processors=tuples))
        if as_tuple
        else DataLoaders(*loaders(tmp_path), **FIELDS)
    )
    learn = learner(tmp_path, dls)
    learn.fit(3, 0.1)
    torch.testing.assert_close(learn.model.weight.detach(), trained_by_hand(loaders(tmp_path)[0], 3))


def test_one_cycle_lowers_the_loss_and_lr_find_leaves_the_weights(tmp_path):
    learn = learner(tmp_path, DataLoaders(*loaders(tmp_path), **FIELDS))
    whole = next(iter(loaders(tmp_path)[1].with_options(batch_size=9)))
    (before,) = learn.validate()
    assert before == pytest.approx(Regression().losses(whole).mean().item())
    assert 1e-7 < learn.lr_find(num_it=30, show_plot=False).valley < 10
    assert torch.equal(learn.model.weight, Regression().weight)
    learn.fit_one_cycle(8, 0.3)
    assert learn.validate()[0] < before / 5


def test_predictions_are_in_the_order_of_the_dataset(tmp_path):
    train, dev = loaders(tmp_path, {"drop": [2]}, bucket_by="id", drop_last=True)
    learn = learner(tmp_path, DataLoaders(train, dev, **FIELDS))
    for number, dataset in enumerate((train.dataset, dev.dataset)):
        whole = next(iter(build_loader(dataset, 100)))
        predictions, labels = learn.get_preds(number)
        torch.testing.assert_close(predictions, Regression()(whole.x, whole.draws).detach())
        assert torch.equal(labels, whole.labels)
    unlabelled = build_dataset(task_config(tmp_path, [2], fields={"id": "id", "x": {"dtype": "float32"}}), split="dev")
    assert torch.equal(learn.get_preds(dl=learn.dls.test_dl(unlabelled))[0], predictions)
    with pytest.raises(ConfigError, match="Raw samples can be its `source`"):
        learn.predict({"x": [0, 0]})


def test_training_alone_and_on_a_stream(tmp_path):
    train, dev = loaders(tmp_path, {"stream": True}, steps_per_epoch=5)
    learn = learner(tmp_path, DataLoaders(train, **FIELDS))
    learn.fit(2, 0.1)
    torch.testing.assert_close(learn.model.weight.detach(), trained_by_hand(train.with_options(), 2))
    with pytest.raises(ConfigError, match="no loader for validation"):
        learn.get_preds()
    assert len(learner(tmp_path, DataLoaders(train, dev, **FIELDS)).get_preds()[0]) == 9  # and no fillers


def test_field_types_reach_the_device(tmp_path):
    dls = DataLoaders(*loaders(tmp_path, {"collate": {"x": "flatten"}}), **FIELDS, device="meta")
    x, draws, labels = dls.one_batch()
    assert x.values.is_meta and draws.is_meta and labels.is_meta and dls.train.loader.stats.read == 0


@pytest.mark.parametrize(
    ("entry", "options", "fields", "message"),
    [
        ({"stream": True}, {}, FIELDS, "needs `steps_per_epoch`"),
        ({}, {"rank": 0, "world_size": 2}, FIELDS, "split by rank"),
        ({}, {"pad_last": True}, FIELDS, "would count the repeated samples"),
        ({}, {}, {}, "Give DataLoaders `x` and `y`"),
        ({}, {}, {"y": "labels"}, "give `x` and `y`"),
        ({}, {}, {"x": "x", "y": "label"}, "Did you mean 'labels'"),
    ],
)
def test_mistakes_are_named(tmp_path, entry, options, fields, message):
    with pytest.raises((ConfigError, DataError), match=message):
        DataLoaders(*loaders(tmp_path, entry, **options), **fields).one_batch()
