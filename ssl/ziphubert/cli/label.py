"""Give every 20 ms frame a pretraining label, by k-means on MFCCs or on a layer of a model.

The same command again continues; under torchrun the ranks share the work.
"""

from dataclasses import MISSING, dataclass
from pathlib import Path

from ziphubert.errors import require
from ziphubert.settings import setting

_LONGEST_WAIT = 14 * 24 * 3600.0  # seconds; a rank that is done waits for the slowest


@dataclass(frozen=True)
class Settings:
    manifest_dir: Path = setting(MISSING, "folder of cut manifests")
    label_dir: Path | None = setting(None, "folder for the labels (default: MANIFEST_DIR/labels)")
    num_clusters: int | None = setting(
        None, "different labels (default: 100, or 500 with a teacher)", low=2, high=65536
    )
    balanced: bool = setting(
        False, "weight and normalise the MFCCs, so labels follow phones better"
    )
    teacher: str | None = setting(
        None, "a model of ours, or a wav2vec2, HuBERT or WavLM in transformers (default: MFCCs)"
    )
    layer: int | None = setting(
        None, "the teacher's encoder stack or transformer layer, from 1 (default: the middle one)"
    )
    codebook: Path | None = setting(
        None, "use the clusters of this label folder or pretrained model instead of fitting"
    )
    alignments: Path | None = setting(None, "CTM file of phones, to report PNMI and purity")
    memory_mb: float = setting(1024.0, "memory for the frames that k-means is fitted on", above=0)
    max_unreadable: float = setting(0.05, "share of the cuts that may be unreadable", low=0, high=1)
    num_workers: int | None = setting(None, "worker processes (default: by the cores)", low=0)
    seed: int = setting(0, "seed of the sample and of k-means", low=0, high=2**32 - 1)

    def __post_init__(self) -> None:
        require(self.layer is None or self.teacher or self.codebook, "--layer needs --teacher")
        require(
            not (self.balanced and self.teacher), "--balanced is for MFCCs, not for a --teacher"
        )


def run(settings: Settings) -> None:
    from ziphubert.inference.teachers import open_codebook, open_teacher
    from ziphubert.labels.alignments import Alignments
    from ziphubert.labels.features import BALANCED, BalancedMfcc, Features
    from ziphubert.labels.labelling import label, open_splits
    from ziphubert.train.ranks import join_ranks

    manifest_dir, alignments = settings.manifest_dir, None
    label_dir = settings.label_dir or manifest_dir / "labels"
    splits = open_splits(manifest_dir)
    codebook = open_codebook(settings.codebook) if settings.codebook else {}
    teacher = settings.teacher or codebook.get("teacher")
    layer = codebook.get("layer") if settings.layer is None else settings.layer
    require(teacher or layer is None, f"{settings.codebook}: is of MFCCs, which have no --layer")

    with join_ranks(_LONGEST_WAIT) as ranks:
        if settings.alignments and ranks.leader:
            alignments = Alignments(settings.alignments, manifest_dir, splits)
        features: Features | None = None
        if settings.balanced or (codebook.get("features") == BALANCED and not teacher):
            features = BalancedMfcc()
        elif teacher:
            features = open_teacher(teacher, layer, ranks.device)
        labelled = label(
            manifest_dir,
            label_dir,
            features=features,
            codebook=codebook,
            num_clusters=settings.num_clusters,
            memory_mb=settings.memory_mb,
            seed=settings.seed,
            max_unreadable=settings.max_unreadable,
            workers=settings.num_workers,
            team=ranks,
        )
    if ranks.leader:
        print(labelled.summary())
    if alignments:
        print(alignments.score(label_dir).summary())
