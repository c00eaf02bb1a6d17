"""What the recommendation changes though nothing is wrong, only where it applies."""

from collections.abc import Iterator

from loadertune.model.finding import Finding
from loadertune.model.settings import Settings
from loadertune.model.workload import Workload


def side_effects(chosen: Settings, workload: Workload) -> Iterator[Finding]:
    baseline = workload.baseline
    other_count = chosen.num_workers != baseline.num_workers
    if (
        workload.seeded
        and workload.shuffled
        and workload.epochs > 1
        and chosen.persistent_workers != baseline.persistent_workers
    ):
        message = (
            "Changing `persistent_workers` changes a seeded run's order from its second epoch on. It stays"
            " repeatable."
        )
        yield Finding("seeded-order", message)
    if workload.checkpoints and other_count:
        message = (
            "This loader's `state_dict` may load only under the count it was saved with,"
            f" {baseline.num_workers} workers. Switch between runs."
        )
        yield Finding("checkpoint-workers", message)
    if (
        workload.stream
        and workload.drop_last
        and workload.batch_size
        and other_count
        and chosen.num_workers > 1
    ):
        most = chosen.num_workers * (workload.batch_size - 1)
        yield Finding(
            "dropped-tail",
            f"With `drop_last`, each worker drops its own short batch: up to {most:,} samples an epoch.",
        )
    if not chosen.in_order and baseline.in_order:
        yield Finding(
            "out-of-order",
            "With `in_order=False` the order of batches depends on timing, so a seeded run is not"
            " repeatable.",
        )
    if workload.cache and workload.epochs > 1:
        message = (
            f"The dataset keeps what it loads in `{workload.cache}`, and each worker fills its own. Later"
            " epochs assume that all of it is kept."
        )
        yield Finding("own-cache", message)
