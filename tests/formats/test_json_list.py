import json
from pathlib import Path

import pytest
from support import write

from darknet_py.predict.rows import json_list


@pytest.mark.parametrize(
    ("keeps_partial", "entries", "expected"), [(True, "12", [1, 2]), (True, "", ["old"]), (False, "12", ["old"])]
)
def test_an_interrupted_list_is_valid_or_leaves_the_old_file(keeps_partial, entries, expected):
    path = write(Path("a.json"), '["old"]')
    with pytest.raises(KeyboardInterrupt), json_list(path, keeps_partial=keeps_partial) as add:
        for entry in entries:
            add(entry)
        raise KeyboardInterrupt
    assert json.loads(path.read_text()) == expected
