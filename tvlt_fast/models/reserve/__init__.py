from .model import Reserve, ReserveConfig

__all__ = ["Reserve", "ReserveConfig"]
