import pytest

from tests.support.backends import plan_of


@pytest.fixture
def planned(tmp_path):
    return lambda model: plan_of(model.write(tmp_path / "model.gguf"))
