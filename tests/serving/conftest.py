import os
import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import requests
from support import DEMO, start


@contextmanager
def _server(cache, *arguments, token="", model=DEMO[:2]):
    environment = os.environ | {"DARKNET_PY_CACHE": str(cache), "DARKNET_PY_TOKEN": token}
    with start("serve", *model, *arguments, "--port", 0, env=environment) as process, requests.Session() as session:
        try:
            ready = re.fullmatch(r"listening on http://[\d.]+:(\d+)\n", process.stdout.readline())
            assert ready, process.communicate()
            url = f"http://127.0.0.1:{ready[1]}"

            def ask(method, path, **options):
                return requests.request(method, url + path, timeout=30, proxies={"http": ""}, **options)

            session.trust_env = False
            yield SimpleNamespace(
                url=url,
                port=int(ready[1]),
                process=process,
                browser=session,
                get=lambda path, **options: ask("GET", path, **options),
                post=lambda path, data=None, **options: ask("POST", path, data=data, **options),
            )
        finally:
            process.kill()


@pytest.fixture
def serve(tmp_path_factory):
    """Starts `darknet-py serve` on the demo's model, with these arguments."""
    cache = tmp_path_factory.getbasetemp() / "cache"
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(_server(cache, *arguments, **options))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One with no cameras, which a module's tests share."""
    with _server(tmp_path_factory.getbasetemp() / "cache") as started:
        yield started
