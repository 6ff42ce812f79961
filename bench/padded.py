"""A baseline for any of our models: its transformers on padded batches and PyTorch references, under torch.compile."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tvlt_fast.models.merlot.model import AttentionReceived
from tvlt_fast.models.packing import Packing, StackPlan
from tvlt_fast.models.padded import Padding
from tvlt_fast.models.transformer import Attend, Block, ScaledAttention, Stream, Transformer


def run_block(block: Block, stream: Stream, shape: torch.Size, mask: Tensor | None, factors: Tensor | None) -> tuple:
    seen = []

    def attend(qkv: Tensor, *_packing: object) -> Tensor:
        padded = (qkv if factors is None else qkv * factors.to(qkv.dtype)).unflatten(0, shape)
        seen.append(padded)
        return F.scaled_dot_product_attention(*padded.permute(2, 0, 3, 1, 4), mask).transpose(1, 2).flatten(0, 1)

    return block.fused(stream, Packing(None, 0), attend), seen[0].detach()


class PaddedTransformer(Transformer):
    run_block = staticmethod(run_block)

    def forward(self, tokens: Tensor, plan: StackPlan, attend: Attend | None = None) -> Tensor:
        if not len(tokens) or not isinstance(attend, ScaledAttention | AttentionReceived | None):
            return super().forward(tokens, plan, attend)  # VATT's text attention pads for itself
        padding = Padding.of_lengths(plan.lengths, tokens.device)
        mask = (
            None if plan.lengths.min() == plan.lengths.max() else padding.present[:, None, None]
        )  # so that flash can run
        factors = None
        if isinstance(attend, ScaledAttention):  # for all of the QKV, in one product that the compiler can fuse
            head_size = self.width // self.blocks[0].heads
            own = F.pad(attend.qk_scale, (0, head_size - attend.qk_scale.shape[1]), value=1)
            factors = padding.pad(torch.stack([own, own, torch.ones_like(own)], 1)[:, :, None]).flatten(0, 1)
        stream = Stream(padding.pad(tokens).flatten(0, 1))
        for block in self.blocks:
            stream, qkv = self.run_block(block, stream, padding.present.shape, mask, factors)
            if isinstance(attend, AttentionReceived):
                attend.record(qkv)
        states = padding.pack(stream.normed(self.norm)[1].unflatten(0, padding.present.shape))
        return states if plan.subset is None else states.index_select(0, plan.subset.rows)


def pad_and_compile(model: nn.Module, compiled: bool = True) -> None:
    """Run the model under `use_backend("reference")` afterwards."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 256  # each stack and shape has a graph of its own
    function = torch.compile(run_block, dynamic=False) if compiled else run_block
    for module in model.modules():
        if isinstance(module, Transformer):
            module.__class__ = PaddedTransformer
            module.run_block = function
    if compiled and hasattr(model, "frame_encoder") and hasattr(model.frame_encoder, "resnet"):
        model.frame_encoder.resnet.compile(dynamic=False)
