"""Text to token ids. Whatever a user's text spells, it never becomes a special token."""

import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import SettingError

HASHED = "hashed"  # needs no download: each lower-cased word's checksum, modulo the vocabulary
_HASHED_SPECIALS = ("[PAD]", "[CLS]", "[SEP]", "[MASK]")


class Tokenizer:
    """`name` is HASHED, a Hugging Face id, or a tokenizer.json; `stored` is that file's text, kept with weights.

    Ids are raised by `reserved`, which leaves the model that many special ids of its own.
    """

    def __init__(self, name: str, vocabulary: int, reserved: int = 0, stored: str | None = None) -> None:
        self.name = name
        self._reserved = reserved
        self._size = vocabulary - reserved
        self._library: Any = None if name == HASHED and stored is None else _load(name, stored)
        needed = self._library.get_vocab_size() if self._library else len(_HASHED_SPECIALS) + 1
        if needed > self._size:
            raise SettingError(f"the tokenizer {name} needs a vocabulary of {needed + reserved}, not {vocabulary}")

    @property
    def stored(self) -> str | None:
        return self._library and self._library.to_str()

    def encode(self, text: str) -> list[int]:
        if self._library:
            return [self._reserved + token for token in self._library.encode(text, add_special_tokens=False).ids]
        first = len(_HASHED_SPECIALS)
        words = re.findall(r"\w+|[^\w\s]", text.casefold())
        return [self._reserved + first + zlib.crc32(word.encode()) % (self._size - first) for word in words]

    def ids(self) -> dict[str, int]:
        """By token. Hashed words have no list."""
        listed = self._library.get_vocab() if self._library else {}
        return {token: self._reserved + number for token, number in listed.items()}

    def special(self, token: str) -> int:
        found = self._library.token_to_id(token) if self._library else _HASHED_SPECIALS.index(token)
        if found is None:
            raise SettingError(f"the tokenizer {self.name} has no {token} token; use one of BERT's kind")
        return self._reserved + found


def read_word_vectors(path: str, table: Tensor) -> str:
    """Fill `table` from a word2vec text file, and return a tokenizer for its words. Row 0 is for all others."""
    tokenizers = _tokenizers()
    ids = {"[UNK]": 0}
    table[0] = 0
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, (word, *values) in enumerate(filter(None, map(str.split, file))):
                if number == 0 and len(values) == 1:  # the header, with the file's shape
                    continue
                if len(values) != table.shape[1]:
                    raise ValueError(f"{word!r} has {len(values)} numbers, and word_width is {table.shape[1]}")
                if len(ids) == len(table):
                    break
                if word.lower() not in ids:
                    table[ids.setdefault(word.lower(), len(ids))] = torch.tensor([float(value) for value in values])
    except (OSError, ValueError) as error:
        raise SettingError(f"word_vectors {path} cannot be used: {error}") from error
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer.to_str()


def _tokenizers() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise SettingError('text needs the tokenizers package: pip install -e ".[text]"') from error
    return tokenizers


def _load(name: str, stored: str | None) -> Any:
    tokenizers = _tokenizers()
    try:
        if stored is not None:
            loaded = tokenizers.Tokenizer.from_str(stored)
        elif name.endswith(".json") or Path(name).exists():
            loaded = tokenizers.Tokenizer.from_file(f"{name}/tokenizer.json" if Path(name).is_dir() else name)
        else:
            loaded = tokenizers.Tokenizer.from_pretrained(name)
    except Exception as error:  # it raises the bare class
        raise SettingError(f"the tokenizer {name} cannot be loaded: {error}") from error
    loaded.no_padding()
    loaded.no_truncation()
    loaded.encode_special_tokens = True  # that is, as the plain text that they are
    return loaded
