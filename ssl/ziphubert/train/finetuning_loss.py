"""The loss of a recogniser, and its errors on dev batches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ziphubert.asr.ctc_search import ctc_greedy
from ziphubert.asr.scoring import Recognised, Score
from ziphubert.asr.tokens import Tokens
from ziphubert.asr.transducer_loss import transducer_losses
from ziphubert.asr.transducer_search import greedy_search
from ziphubert.model.draws import Draws
from ziphubert.model.heads import BLANK, Recogniser
from ziphubert.model.hubert import Masking
from ziphubert.model.packing import Selection
from ziphubert.train.finetuning_config import RecogniserConfig

ERROR_COUNTS = ("word_errors", "words", "char_errors", "chars")
FIRST_PRUNED_SCALE = 0.1


class TrainableRecogniser(Recogniser):
    """Adds no tensor to `Recogniser`."""

    def __init__(self, config: RecogniserConfig, tokens: Tokens) -> None:
        super().__init__(config.encoder, config.heads, len(tokens))
        self.config, self.tokens = config, tokens

    def forward(
        self, batch: dict[str, Tensor], draws: Draws | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The summed loss of a padded batch, and sums to report under icefall's names.

        `batch` has `wave`, `samples`, `tokens`, `token_lens`, `mask`, the fields of a `Selection`
        and, optionally, `channel_mask`. With `references` (rows of UTF-8, padded with zeros) it is
        also decoded greedily and scored.
        """
        steps_done = float("inf") if draws is None else draws.steps_done
        frozen = steps_done < self.config.freeze_encoder_steps
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            output, lengths = self._encode(batch, draws)

        terms = self._transducer_terms(output, lengths, batch, draws)
        terms |= self._ctc_terms(output, lengths, batch, draws)
        weights = self._term_weights(steps_done)
        loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        if frozen:
            loss = loss + self._zero_from_encoder()
        sums = {"frames": lengths.sum().float(), "loss": loss} | terms
        if "references" in batch:
            sums |= self._errors(output, lengths, batch["references"])
        return loss, {name: value.detach() for name, value in sums.items()}

    def _encode(self, batch: dict[str, Tensor], draws: Draws | None) -> tuple[Tensor, Tensor]:
        selection = Selection(*(batch[name] for name in Selection._fields))
        masking = Masking(batch["mask"], selection, batch.get("channel_mask"))
        encoded = self.encoder.encode(batch["wave"], batch["samples"], masking, draws)
        assert encoded.lengths is not None
        return encoded.output, encoded.lengths

    def _zero_from_encoder(self) -> Tensor:
        """DDP waits for a gradient of every parameter. Zeros from the start move no weight."""
        return 0 * torch.stack([p.sum() for p in self.encoder.parameters()]).sum()

    def _term_weights(self, steps_done: float) -> dict[str, float]:
        losses = self.config.losses
        warmed = min(1.0, steps_done / losses.warm_step) if losses.warm_step else 1.0
        return {
            "simple_loss": 1 - warmed * (1 - losses.simple_loss_scale),
            "pruned_loss": FIRST_PRUNED_SCALE + (1 - FIRST_PRUNED_SCALE) * warmed,
            "ctc_loss": losses.ctc_loss_scale if self.config.heads.use_transducer else 1.0,
        }

    def _transducer_terms(
        self, output: Tensor, lengths: Tensor, batch: dict[str, Tensor], draws: Draws | None
    ) -> dict[str, Tensor]:
        if self.decoder is None or self.joiner is None:
            return {}
        decoded = self.decoder(batch["tokens"], batch["token_lens"], draws)
        simple, pruned = transducer_losses(
            self.simple_am_proj(output),
            self.simple_lm_proj(decoded),
            self.joiner.encoder_proj(output),
            self.joiner.decoder_proj(decoded),
            self.joiner,
            batch["tokens"],
            lengths,
            batch["token_lens"],
            prune_range=self.config.losses.prune_range,
            lm_scale=self.config.losses.lm_scale,
            am_scale=self.config.losses.am_scale,
        )
        return {"simple_loss": simple.sum(), "pruned_loss": pruned.sum()}

    def _ctc_terms(
        self, output: Tensor, lengths: Tensor, batch: dict[str, Tensor], draws: Draws | None
    ) -> dict[str, Tensor]:
        if self.ctc_output is None:
            return {}
        log_probs = self.ctc_log_probs(output, draws).transpose(0, 1)
        tokens, token_lens = batch["tokens"], batch["token_lens"]
        return {"ctc_loss": F.ctc_loss(log_probs, tokens, lengths, token_lens, BLANK, "sum")}

    def _errors(self, output: Tensor, lengths: Tensor, references: Tensor) -> dict[str, Tensor]:
        """For each head, a vector of `ERROR_COUNTS`."""
        texts = [row.tobytes().rstrip(b"\0").decode() for row in references.cpu().numpy()]
        found = {}
        if self.joiner is not None:
            found["transducer_errors"] = greedy_search(self, output, lengths)
        if self.ctc_output is not None:
            found["ctc_errors"] = ctc_greedy(self.ctc_log_probs(output), lengths)
        sums = {}
        for name, hypotheses in found.items():
            results = (
                Recognised("", text, self.tokens.decode(hypothesis.tokens))
                for text, hypothesis in zip(texts, hypotheses, strict=True)
            )
            counts = Score(results, self.tokens.normaliser).counts
            sums[name] = torch.tensor([counts[key] for key in ERROR_COUNTS])
        return sums
