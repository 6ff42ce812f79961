from .model import Vatt, VattConfig

__all__ = ["Vatt", "VattConfig"]
