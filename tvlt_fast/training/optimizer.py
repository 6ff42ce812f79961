"""Which parameters train, and at what rate and decay."""

from typing import Any

import torch
from torch import nn

from ..errors import SettingError
from ..models.transformer import Transformer
from ..recipes.training_settings import OptimizerSettings
from .muon import MuonWithAdamW

HEADS = ("classifier", "matching_head", "ranking_head", "contrastive_head")  # the modules that count as a head


def is_of_head(name: str) -> bool:
    return name.partition(".")[0] in HEADS


def freeze_encoder(model: nn.Module) -> list[nn.Parameter]:
    """Returns those that it has frozen."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    if not any(map(is_of_head, trained)):
        raise SettingError(f"freeze_encoder leaves nothing to train: this model has no {' or '.join(HEADS)}")
    frozen = [param for name, param in trained.items() if not is_of_head(name)]
    for param in frozen:
        param.requires_grad_(False)
    return frozen


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """Group the parameters by `peak_lr`, which the schedule scales. New ones are spared layer decay."""
    levels = _levels_below_top(model)
    levels |= {param: 0 for name, param in model.named_parameters() if name in getattr(model, "new_parameters", ())}
    groups: dict[tuple[float, float, bool], dict[str, Any]] = {}
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        if is_of_head(name):
            peak = settings.head_learning_rate or settings.learning_rate
        else:
            peak = settings.learning_rate * settings.layer_decay ** levels[param]
        decay = settings.weight_decay if name.endswith("weight") and param.ndim > 1 else 0.0
        muon = settings.optimizer == "muon" and ".blocks." in name and param.ndim == 2
        group = {"params": [], "peak_lr": peak, "weight_decay": decay, "muon": muon}
        groups.setdefault((peak, decay, muon), group)["params"].append(param)
    adamw = torch.optim.AdamW(list(groups.values()), betas=(0.9, settings.beta2), eps=settings.adam_epsilon, fused=True)
    return MuonWithAdamW(adamw) if settings.optimizer == "muon" else adamw


def _levels_below_top(model: nn.Module) -> dict[nn.Parameter, int]:
    """For layer-wise decay, as in BEiT: 0 for a stack's final norm, 1 for its last block, and so on down.

    What lies outside every stack counts as an embedding, below the deepest stack's first block.
    """
    stacks = [module for module in model.modules() if isinstance(module, Transformer)]
    bottom = max((len(stack.blocks) + 1 for stack in stacks), default=0)
    levels = dict.fromkeys(model.parameters(), bottom)
    for stack in stacks:
        levels |= dict.fromkeys(stack.parameters(), 0)
        for number, block in enumerate(stack.blocks):
            levels |= dict.fromkeys(block.parameters(), len(stack.blocks) - number)
    return levels
