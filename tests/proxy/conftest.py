import pytest

from vllm_piton.proxy import discovery, servers


@pytest.fixture(autouse=True)
def fast_checks(monkeypatch):
    monkeypatch.setattr(servers, "HEALTH_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "INTERVAL_SECONDS", 0.05)
