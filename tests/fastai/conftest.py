import warnings

import pytest


@pytest.fixture(autouse=True)
def no_attribute_is_shadowed():
    """fastai warns of a callback that sets an attribute which its learner has too."""
    warnings.filterwarnings("error", ".*shadowing")
