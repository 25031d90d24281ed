import pytest

from tests.support.llama_cpp.files import converting


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    with converting(tmp_path_factory.mktemp("gguf")) as convert:
        yield convert
