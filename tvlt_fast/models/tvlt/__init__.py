from .config import TvltConfig
from .features import Features
from .model import Tvlt
from .plan import Language, MaskedInputs, Plan, Planner

__all__ = ["Features", "Language", "MaskedInputs", "Plan", "Planner", "Tvlt", "TvltConfig"]
