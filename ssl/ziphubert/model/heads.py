"""A recogniser: the encoder with a CTC head, a stateless transducer, or both."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.config import EncoderConfig
from ziphubert.model.draws import Draws
from ziphubert.model.head_config import DECODER_GROUP, HeadConfig
from ziphubert.model.hubert import SpeechEncoder
from ziphubert.model.primitives import ScaledLinear, valid_frames
from ziphubert.model.sites import Balancer, Context

BLANK = 0
CTC_DROPOUT = 0.1
PROJECTION_SCALE = 0.25


class Decoder(nn.Module):
    """Sees only the last `context_size` tokens. A search starts from (−1, ..., −1, blank)."""

    def __init__(self, vocab_size: int, width: int, context_size: int) -> None:
        super().__init__()
        self.context_size = context_size
        self.embedding = nn.Embedding(vocab_size, width)
        self.balancer = Balancer((0.0, 1.0), (0.5, 1.0), prob=0.05)
        if context_size > 1:
            groups = width // DECODER_GROUP
            self.conv = nn.Conv1d(width, width, context_size, groups=groups, bias=False)
            self.balancer2 = Balancer((0.0, 1.0), (0.5, 1.0), prob=0.05)

    def forward(self, tokens: Tensor, lengths: Tensor, draws: Draws | None = None) -> Tensor:
        """`[rows, Y + 1, width]`: the output before each of `[rows, Y]` tokens, and after all."""
        history = F.pad(tokens, (1, 0), value=BLANK)
        context = Context(draws, valid_frames(lengths + 1, history.shape[1]))
        x = self.balancer(self.embedding(history), context)
        if self.context_size == 1:
            return x
        x = self.conv(F.pad(x.mT, (self.context_size - 1, 0))).mT
        return self.balancer2(x.relu(), context)

    def step(self, contexts: Tensor) -> Tensor:
        """`[N, width]` for `[N, context_size]` tokens, oldest first; a negative one is absent."""
        x = self.embedding(contexts.clamp(min=0)) * (contexts >= 0)[:, :, None]
        return x[:, 0] if self.context_size == 1 else self.conv(x.mT)[:, :, 0].relu()


class Joiner(nn.Module):
    def __init__(self, encoder_dim: int, decoder_dim: int, width: int, vocab_size: int) -> None:
        super().__init__()
        self.encoder_proj = ScaledLinear(encoder_dim, width, PROJECTION_SCALE)
        self.decoder_proj = ScaledLinear(decoder_dim, width, PROJECTION_SCALE)
        self.output_linear = nn.Linear(width, vocab_size)

    def forward(self, projected_encoder: Tensor, projected_decoder: Tensor) -> Tensor:
        """Logits. The caller applies the projections, once each; their results broadcast."""
        return self.output_linear(torch.tanh(projected_encoder + projected_decoder))


class Recogniser(nn.Module):
    """Its tensors have icefall's names. A head that it lacks is None."""

    def __init__(self, encoder: EncoderConfig, heads: HeadConfig, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size, width = vocab_size, encoder.zipformer.output_dim
        self.encoder = SpeechEncoder(encoder)
        self.decoder: Decoder | None = None
        self.joiner: Joiner | None = None
        self.ctc_output: nn.Module | None = None
        if heads.use_transducer:
            self.decoder = Decoder(vocab_size, heads.decoder_dim, heads.context_size)
            self.joiner = Joiner(width, heads.decoder_dim, heads.joiner_dim, vocab_size)
            self.simple_am_proj = ScaledLinear(width, vocab_size, PROJECTION_SCALE)
            self.simple_lm_proj = ScaledLinear(heads.decoder_dim, vocab_size, PROJECTION_SCALE)
        if heads.use_ctc:
            # Place 0 is icefall's dropout, which here comes from the draws.
            self.ctc_output = nn.Sequential(nn.Identity(), nn.Linear(width, vocab_size))

    def ctc_log_probs(self, encoder_out: Tensor, draws: Draws | None = None) -> Tensor:
        """Float32 `[..., vocab_size]`."""
        if self.ctc_output is None:
            raise ValueError("this recogniser has no CTC head")
        if draws is not None:
            encoder_out = draws.dropout(encoder_out, CTC_DROPOUT)
        return self.ctc_output(encoder_out).float().log_softmax(-1)
