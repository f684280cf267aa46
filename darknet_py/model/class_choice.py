"""From the names or numbers by which a user chooses classes to the classes' numbers."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral

from ..base.errors import DarknetError

ClassKey = str | int


def class_numbers(chosen: ClassKey | Iterable[ClassKey], names: Sequence[str]) -> tuple[int, ...]:
    """The number of each chosen class, once and in the order given."""
    keys = [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else list(chosen)
    if not keys:
        raise DarknetError("the list of classes is empty; leave it out to have them all")
    return tuple(dict.fromkeys(number for key in keys for number in _numbers_of(key, names)))


def typed_class_numbers(texts: Iterable[str], names: Sequence[str]) -> tuple[int, ...]:
    """The same for lists as they are typed, such as "cat, dog". A name may itself have a comma, if it stands alone."""
    keys = [key.strip() for text in texts for key in ([text] if text in names else text.split(","))]
    return class_numbers(filter(None, keys), names)


def _numbers_of(key: object, names: Sequence[str]) -> list[int]:
    """Several classes may share a name. In a string a name wins over a number, since some models detect digits."""
    if isinstance(key, str):
        if named := [number for number, name in enumerate(names) if name == key]:
            return named
        if not re.fullmatch(r"-?[0-9]{1,9}", key):
            raise DarknetError(f"there is no class {key!r}; {_advice(key, names)}")
    elif isinstance(key, bool) or not isinstance(key, Integral):
        raise DarknetError(f"a class is a name or a number, not {key!r}")
    if not 0 <= int(key) < len(names):
        raise DarknetError(f"there is no class {key}; the numbers run from 0 to {len(names) - 1}")
    return [int(key)]


def _advice(typed: str, names: Sequence[str]) -> str:
    if all(name.isdecimal() for name in names):
        return "this model's classes have only numbers, so give their names with --names"
    by_lower_case = {name.lower(): name for name in names}
    [nearest] = get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0)
    return f"the nearest name is {by_lower_case[nearest]!r}"
