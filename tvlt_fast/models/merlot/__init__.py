from .model import Merlot, MerlotConfig

__all__ = ["Merlot", "MerlotConfig"]
