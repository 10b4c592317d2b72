"""The settings that shape micro-batches."""

from dataclasses import dataclass

from ziphubert.settings import setting


@dataclass(frozen=True)
class BatchConfig:
    max_duration: float = setting(
        300.0, "seconds of audio per micro-batch and rank", above=0, change="epoch"
    )
    num_buckets: int = setting(
        30, "groups of similar duration to draw batches from", low=1, high=10000, change="epoch"
    )
    bucketing_sampler: bool = setting(True, "batch similar durations together", change="epoch")
    shuffle: bool = setting(True, "use another order in every epoch", change="epoch")
    drop_last: bool = setting(False, "leave out an epoch's incomplete batch", change="epoch")


@dataclass(frozen=True)
class CropConfig:
    min_keep_size: int = setting(32000, "shortest cut to use, in samples", low=0, change="epoch")
    max_keep_size: int | None = setting(
        None, "longest cut to use, in samples (default: no limit)", low=1, change="epoch"
    )
    max_sample_size: int = setting(250000, "longest crop, in samples", low=1, change="epoch")
    random_crop: bool = setting(True, "crop at a random frame, not at the start", change="epoch")
    batch_shapes: int | None = setting(
        None,
        "crop all batches to so many shapes (default: any number)",
        low=1,
        high=16,
        change="epoch",
    )


@dataclass(frozen=True)
class MaskConfig:
    mask_prob: float = setting(0.8, "spans per frame, times their length", low=0, high=1)
    mask_length: int = setting(10, "frames per span", low=1)
    equal_mask_counts: bool = setting(
        True, "unmask single frames until all rows of a batch have as many masked, as published"
    )
    mask_channel_prob: float = setting(0.0, "as --mask-prob, for zeroed channels", low=0, high=1)
    mask_channel_length: int = setting(10, "channels per span", low=1)
