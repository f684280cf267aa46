"""The engines that tests go through. They come from the registry, so a new engine is tested without being listed."""

import pytest

from darknet_py.engines.choice import ENGINES

USUAL_ENGINES = [name for name, spec in ENGINES.items() if spec.is_automatic]
ALL_ENGINES = [name if name in USUAL_ENGINES else pytest.param(name, marks=pytest.mark.slow) for name in ENGINES]
