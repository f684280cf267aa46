import pytest

from darknet_py.training import logs


@pytest.fixture
def real_chart():
    """Ask for this in a test that looks at a run's chart."""


@pytest.fixture(autouse=True)
def blank_chart(request, monkeypatch):
    """Drawing the chart takes most of a toy run's time."""
    if "real_chart" not in request.fixturenames:
        monkeypatch.setattr(logs._Curves, "draw", lambda _, path: path.touch())
