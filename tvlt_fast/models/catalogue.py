from .base import Model
from .tvlt import Tvlt

MODELS: dict[str, type[Model]] = {each.name: each for each in (Tvlt,)}
