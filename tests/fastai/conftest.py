import warnings

import pytest


@pytest.fixture(autouse=True)
def no_warning_of_ours():
    """Our own faults only warn, so they would pass unseen."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(warning.message) for warning in caught]
    assert not [text for text in said if "Training goes on" in text or "shadowing" in text]
