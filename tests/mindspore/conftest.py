import pytest


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Keep the Cells that a test registers from the other tests."""
    # `pytest --unit` reads every conftest.py, and has no vLLM.
    from vllm import ModelRegistry

    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
