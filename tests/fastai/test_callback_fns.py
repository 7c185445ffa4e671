"""fastai 1's `callback_fns=`, in fastai 2."""

import inspect
import pickle
from functools import partial

import pytest
import torch
from fastai.learner import Learner
from fastai.vision.all import resnet18, unet_learner, vision_learner
from fastai.vision.gan import GANLearner
from torch import nn

from memcallbacks.fastai import PeakMemMetric, enable_callback_fns
from tests.fastai.learners import AN_EPOCH, learner, loaders, stages
from tests.fastai.test_workflows import tabular
from tests.support import run_python


def count_ours(learn):
    return [type(cb) for cb in learn.cbs].count(PeakMemMetric)


def on_images(factory, **options):
    loss = nn.CrossEntropyLoss()
    return factory(loaders((3, 32, 32)), resnet18, False, 2, False, loss_func=loss, **options)


def test_an_entry_is_a_callback_or_makes_one():
    made = [PeakMemMetric, [partial(PeakMemMetric, verbose=False)], lambda learn: PeakMemMetric(learn)]
    assert [count_ours(learner(callback_fns=entry)) for entry in (*made, PeakMemMetric(), None)] == [
        1
    ] * 4 + [0]
    with pytest.raises(ValueError, match="`callback_fns` got 'peak'"):
        learner(callback_fns="peak")


@pytest.mark.parametrize("make", [tabular, partial(on_images, vision_learner)], ids=["tabular", "vision"])
def test_a_factorys_learner_trains_and_pickles(make):
    learn = make(callback_fns=lambda learn: PeakMemMetric(learn))  # which cannot be pickled
    learn.fit(1)
    assert stages(learn.memory_tracker) == AN_EPOCH
    assert count_ours(pickle.loads(pickle.dumps(learn))) == 1


def test_the_other_factories_take_it():
    unet = on_images(unet_learner, callback_fns=PeakMemMetric, self_attention=True)
    assert "SelfAttention" in str(unet.model)  # the model still gets its own keywords
    gan = GANLearner.wgan(loaders(), nn.Linear(8, 8), nn.Linear(8, 1), callback_fns=PeakMemMetric)
    assert count_ours(unet) == count_ours(gan) == 1


def test_a_factory_is_otherwise_as_it_was():
    assert {"arch", "n_in"} <= set(inspect.signature(vision_learner).parameters)
    assert "def vision_learner(dls, arch" in inspect.getsource(vision_learner)
    learn = on_images(vision_learner, ps=0.125)
    assert (learn.arch, learn.n_out, learn.model[1][-2].p, count_ours(learn)) == (resnet18, 2, 0.125, 0)
    with pytest.raises(TypeError, match=r"vision_learner\(\) missing 1 required positional argument"):
        vision_learner(torch.ones(1))


def test_enabling_it_does_nothing_more():
    init = Learner.__init__
    enable_callback_fns()
    assert Learner.__init__ is init
    assert count_ours(learner(callback_fns=PeakMemMetric)) == 1


OURS = "from memcallbacks.fastai import PeakMemMetric"
THEIRS = "from fastai.vision.all import *"


@pytest.mark.parametrize(
    "imports",
    [f"{THEIRS}; {OURS}", f"{OURS}; assert 'fastai.vision.learner' not in sys.modules; {THEIRS}"],
    ids=["ours last", "ours first"],
)
def test_the_order_of_imports_does_not_matter(imports):
    run_python(f"""
        import sys; {imports}
        dls = DataLoaders.from_dsets([(torch.ones(3, 32, 32), 0)] * 2, bs=2, num_workers=0, device="cpu")
        for factory in (vision_learner, unet_learner):
            learn = factory(dls, resnet18, False, 2, False, loss_func=mse, callback_fns=PeakMemMetric)
            assert type(learn.memory_tracker) is PeakMemMetric
    """)
