"""The learning rate of a run whose encoder starts frozen."""

import math
from dataclasses import asdict, dataclass, replace

from ziphubert.train.config import Eden, LoopConfig
from ziphubert.train.finetuning_config import FinetuneConfig
from ziphubert.train.scaled_adam import BETA2


@dataclass(frozen=True)
class ThawingEden(Eden):
    """Warms up again when the encoder thaws. The decay counts the frozen steps too."""

    frozen_steps: int = 0

    def rate(self, step: int, epochs: float, hours: float = 0.0) -> float:
        if step <= self.frozen_steps:
            return super().rate(step, epochs, hours)
        since, warm = step - self.frozen_steps, replace(self, warmup_batches=0)
        warmed = super().rate(since, 0) / Eden.rate(warm, since, 0)
        # ScaledAdam takes the frozen steps' zeros for real gradients. Its estimate of their size
        # is then too low, and its first updates would be up to seven times too large.
        correction = math.sqrt((1 - BETA2**since) / (1 - BETA2**step))
        return Eden.rate(warm, step, epochs, hours) * warmed * correction


def loop_settings(config: FinetuneConfig) -> LoopConfig:
    loop, frozen_steps = config.training, config.model.freeze_encoder_steps
    if not frozen_steps:
        return loop
    schedule = ThawingEden(**asdict(loop.learning_rate), frozen_steps=frozen_steps)
    return replace(loop, learning_rate=schedule)
