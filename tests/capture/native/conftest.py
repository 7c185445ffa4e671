import pytest


@pytest.fixture(autouse=True)
def on_the_recorder(monkeypatch):
    monkeypatch.setenv("MEMCALLBACKS_ENGINE", "native")
