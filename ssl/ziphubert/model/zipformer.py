"""The Zipformer encoder: stacks of layers, each at its own frame rate and width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ziphubert.model.attention import position_offsets, position_table
from ziphubert.model.config import ZipformerConfig
from ziphubert.model.draws import Draws
from ziphubert.model.layer import Layer
from ziphubert.model.primitives import Bypass, masked, valid_frames
from ziphubert.model.schedules import layer_drop
from ziphubert.model.sites import Context, Drop, SiteDraws

POSITION_DROPOUT = 0.15
FEATURE_DROP = 0.125


class Stack(nn.Module):
    def __init__(self, config: ZipformerConfig, number: int) -> None:
        super().__init__()
        self.config, self.stack = config, config.stacks[number]
        stacks, count = len(config.stacks), self.stack.num_encoder_layers
        factor = self.stack.downsampling_factor
        self.layers = nn.ModuleList(
            Layer(self.stack, config.pos_dim, layer_drop(number, stacks, layer, count, factor))
            for layer in range(count)
        )

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | None,
        table: Tensor,
        coins: Tensor | None,
        draws: SiteDraws | None,
    ) -> Tensor:
        context = Context(draws, None if lengths is None else valid_frames(lengths, x.shape[1]))
        keep = None if coins is None else self._feature_mask(coins)
        x = masked(x, keep)
        for layer in self.layers:
            if self.config.checkpoint_activations and torch.is_grad_enabled():
                x = checkpoint(
                    layer, x, table, context, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = layer(x, table, context)
            x = masked(x, keep)
        return x

    def _feature_mask(self, coins: Tensor) -> Tensor:
        """The first coin drops all channels past the unmasked ones, the second their upper half."""
        width, unmasked = self.stack.encoder_dim, self.stack.encoder_unmasked_dim
        middle = (unmasked + width) // 2
        lower, upper = coins.cumprod(dim=2).chunk(2, dim=2)
        parts = [lower.expand(-1, 1, middle - unmasked), upper.expand(-1, 1, width - middle)]
        return F.pad(torch.cat(parts, dim=2), (unmasked, 0), value=1.0)


class Downsample(nn.Module):
    """A learnt mean over groups of frames; an utterance's own last frame fills its last group."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.bias = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        rows, frames, width = x.shape
        groups = (frames + self.factor - 1) // self.factor
        source = torch.arange(groups * self.factor, device=x.device)
        source = source.clamp(max=frames - 1 if lengths is None else lengths[:, None] - 1)
        source = source + frames * torch.arange(rows, device=x.device)[:, None]
        grouped = x.flatten(0, 1).index_select(0, source.flatten())
        grouped = grouped.view(rows, groups, self.factor, width)
        return (grouped * self.bias.softmax(0)[:, None]).sum(2)


class DownsampledStack(nn.Module):
    def __init__(self, config: ZipformerConfig, number: int) -> None:
        super().__init__()
        self.factor = config.downsampling_factor[number]
        self.downsample = Downsample(self.factor)
        self.encoder = Stack(config, number)
        self.out_combiner = Bypass(config.encoder_dim[number])

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | None,
        table: Tensor,
        coins: Tensor | None,
        draws: SiteDraws | None,
    ) -> Tensor:
        groups = None if lengths is None else (lengths + self.factor - 1) // self.factor
        slow = self.encoder(self.downsample(x, lengths), groups, table, coins, draws)
        group_of_frame = torch.arange(x.shape[1], device=x.device) // self.factor
        return self.out_combiner(x, slow.index_select(1, group_of_frame), Context(draws))


class Zipformer(nn.Module):
    def __init__(self, config: ZipformerConfig) -> None:
        super().__init__()
        self.config, self.widths = config, config.encoder_dim
        self.encoders = nn.ModuleList(
            (Stack if factor == 1 else DownsampledStack)(config, number)
            for number, factor in enumerate(config.downsampling_factor)
        )
        self.feature_mask = Drop(FEATURE_DROP, width=2)

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, draws: Draws | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The output and each stack's, all at the input's frame rate."""
        return self.run_stacks(x, lengths, self.position_tables(x.shape[1], x.device, draws), draws)

    def position_tables(
        self, frames: int, device: torch.device, draws: Draws | None, padded: int | None = None
    ) -> list[Tensor]:
        """Each stack's. Widened for a `padded` number of frames, they keep their dropout."""
        tables = []
        for factor in self.config.downsampling_factor[: len(self.encoders)]:
            own = (frames + factor - 1) // factor
            table = position_table(position_offsets(own, device), self.config.pos_dim)
            if draws is not None:
                table = draws.dropout(table, POSITION_DROPOUT)
            if padded is not None:
                margin = (padded + factor - 1) // factor - own
                table = F.pad(table, (0, 0, margin, margin))
            tables.append(table)
        return tables

    def run_stacks(
        self, x: Tensor, lengths: Tensor | None, tables: list[Tensor], draws: SiteDraws | None
    ) -> tuple[Tensor, list[Tensor]]:
        coins = self.feature_mask(Context(draws))
        outputs = []
        for stack, width, table in zip(self.encoders, self.widths, tables, strict=True):
            # Negative padding cuts channels off.
            x = stack(F.pad(x, (0, width - x.shape[2])), lengths, table, coins, draws)
            outputs.append(x)

        # Each output channel comes from the last stack that has it.
        parts, filled = [], 0
        for output in reversed(outputs):
            if output.shape[2] > filled:
                parts.append(output[:, :, filled:])
                filled = output.shape[2]
        return torch.cat(parts, dim=2), outputs
