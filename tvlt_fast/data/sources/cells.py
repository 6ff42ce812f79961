"""Lists and mappings that a table holds as text, the way pandas, NumPy and JSON write them."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

LIST_COLUMNS = ("text", "label", "answer", "choices", "captions", "drawn_boxes")
NUMBER_COLUMNS = ("answer", "choices")  # elsewhere, [1] or [0, 10] is more likely a footnote or a range
MAX_LENGTH = 2**24

_VALUE = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+"""
_ITEM = re.compile(rf"np\.\w+\(({_VALUE})\)|({_VALUE})")
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:[,\s]++|(?=\])))*+\]")


def decoded(column: str, cell: Any) -> Any:
    """Parse a cell that holds a list or a mapping as text. Any other is returned as it is."""
    if column not in LIST_COLUMNS or not isinstance(cell, str) or cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return cell
    value = _parsed(cell) if len(cell) <= MAX_LENGTH else None
    if isinstance(value, dict):
        return value if column in ("answer", "label") else cell
    if isinstance(value, tuple | set) and value and all(isinstance(item, str) for item in value):
        return list(value) if isinstance(value, tuple) else sorted(value)
    if not isinstance(value, list):
        return cell
    is_numbers = bool(value) and all(isinstance(item, int | float) for item in value)
    return cell if is_numbers and column not in NUMBER_COLUMNS else value


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if _FLAT_LIST.fullmatch(text):  # NumPy writes no commas, and Python would join ['a' 'b'] into one string
        text = "[" + ", ".join(wrapped or bare for wrapped, bare in _ITEM.findall(text)) + "]"
    try:
        with warnings.catch_warnings(action="ignore"):  # about backslashes in what turns out to be plain text
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
