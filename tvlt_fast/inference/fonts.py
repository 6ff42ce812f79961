"""Drawing the user's own labels and file names, which matplotlib's default font may have no letters for."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.ft2font import FT2Font

logger = logging.getLogger("tvlt_fast")


class Lettering:
    """Finds installed fonts for some texts. A text that none can draw gets a number, which a message explains."""

    def __init__(self, texts: Iterable[str]) -> None:
        texts = list(dict.fromkeys(texts))
        families = list(rcParams["font.family"])
        missing = _lacking(font_manager.findfont(font_manager.FontProperties()), set("".join(texts)))
        # The folders are searched, as matplotlib's own list leaves out fonts that were installed after it was made.
        for path in sorted(font_manager.findSystemFonts(), key=_regular_first) if missing else ():
            with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # a damaged or a bitmap font
                if (still_missing := _lacking(path, missing)) != missing:
                    font_manager.fontManager.addfont(path)
                    families.append(FT2Font(path).family_name)
                    missing = still_missing
            if not missing:
                break
        # Keywords for matplotlib's text. A $ in a label is a dollar sign.
        self.style: dict[str, Any] = {"fontfamily": families, "parse_math": False, "usetex": False}
        undrawable = [text for text in texts if missing & set(text)]
        self._numbers = {text: f"#{number}" for number, text in enumerate(undrawable, 1)}
        if undrawable:
            logger.warning(
                "No installed font can draw some names, so the picture has numbers: %s. Install one that can, "
                "such as Noto (`apt install fonts-noto-cjk` for Chinese, Japanese and Korean)",
                ", ".join(f"{number} is {text}" for text, number in self._numbers.items()),
            )

    def shown(self, text: str) -> str:
        return self._numbers.get(text, text)


def _lacking(font_path: str, characters: set[str]) -> set[str]:
    font = FT2Font(font_path)
    return {character for character in characters if not font.get_char_index(ord(character))}


def _regular_first(path: str) -> tuple[bool, bool, str]:
    return "regular" not in path.lower(), "sans" not in path.lower(), path
