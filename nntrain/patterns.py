"""Regular expressions that are compiled on first use. Compiling them all would add 15 ms to every command."""

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, pattern: Any, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(re.compile(self.pattern, self._flags), name)
        setattr(self, name, attribute)
        return attribute


def compile_lazily[Text: (str, bytes)](pattern: Text, flags: int = 0) -> re.Pattern[Text]:
    """Return an object with the attributes of `re.compile(pattern, flags)`. The functions of `re` do not accept it."""
    return cast("re.Pattern[Text]", _LazyPattern(pattern, flags))


def contains_digit(text: str) -> bool:
    """Return whether `text` has a digit. Without one, the patterns of dates and durations need not be compiled."""
    return any(map(str.isdigit, text))
