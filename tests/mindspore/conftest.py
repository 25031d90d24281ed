import pytest
from vllm import ModelRegistry


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Keep the Cells that a test registers from the other tests."""
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
