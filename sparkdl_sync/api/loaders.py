"""`Loader`, which gives a user's own loop the rows that `fit` would train on."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.hardware import host_cores
from sparkdl_sync.columns.encoder import Loading, Transforms
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.columns.schema import LABEL, Schema
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import CUSTOM, RunConfig, flatten
from sparkdl_sync.dataset import loader as encoders
from sparkdl_sync.dataset import versions
from sparkdl_sync.dataset.loading.processes.client import LoaderProcesses
from sparkdl_sync.dataset.manifest import Manifest, require_files
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver.given_tables import is_frame
from sparkdl_sync.driver.training_plan import whole_image_settings
from sparkdl_sync.engine import batch as loaded
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.engine.randomness import kept_randomness, seed_generators
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.formats.model_card import ModelCall
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.schedule import draws, order, passes
from sparkdl_sync.schedule.loading import decoding_processes
from sparkdl_sync.schedule.position import Position
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import Location, PathLike, locate
from sparkdl_sync.torch_private import map_tensors

# Batch norm refuses a single row.
_FILLER_ROWS = 2
_ROW_WEIGHT = "row_weight"
# The variables of torchrun and our own gangs, of horovodrun, and of mpirun.
_PLACES = (("RANK", "WORLD_SIZE"), ("HOROVOD_RANK", "HOROVOD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class Batch(dict[str, Any]):
    """One worker's part of a step: tensors by feature, and `label`."""

    weight: float  # A mean over these rows, times this, and averaged over the workers, is the whole step's mean.
    rows: int  # 0 for filler
    epoch: int  # from 0
    step: int  # from 0, over all the epochs

    @classmethod
    def of(cls, tensors: Mapping[str, Any], facts: dict[str, Any]) -> Batch:
        """The facts belong to a class of the batch's own, since DDP and Trainer copy it as `type(batch)(items)`."""
        batch: Batch = type("Batch", (Batch,), facts | {"_facts": facts})(tensors)
        return batch

    def to(self, *arguments: Any, **options: Any) -> Batch:
        """Move every tensor, as `Tensor.to` does."""
        return type(self)(map_tensors(lambda tensor: tensor.to(*arguments, **options), dict(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch.of, (dict(self), vars(type(self))["_facts"])


class Loader:
    """Gives a worker its part of every step. A step has the same rows and augmentation on any number of workers.

    Args:
        data: A dataset from `prepare`.
        batch_size: The rows of a whole step, over all the workers.
        epochs: How many a pass over the loader has. Without it, each pass is the next epoch.
        seed: Decides the order and the augmentation.
        split: "val" and "test" are never augmented, and every pass over them is the same.
        rank: With `workers`, this process's place. By default it is that in the gang, or under torchrun.
        device: Where the tensors are put.
        transform: From a PIL image to a tensor, in place of the `image` settings.
        **settings: `image` and `loader`, as `fit` takes them.
    """

    def __init__(
        self,
        data: PathLike,
        batch_size: int,
        *,
        epochs: int | None = None,
        seed: int = 0,
        split: str = "train",
        rank: int | None = None,
        workers: int | None = None,
        device: str | torch.device = "cpu",
        transform: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> None:
        if is_frame(data):
            raise UsageError("A Loader reads a dataset. Make one first: data = sds.prepare(frame, path, features=...).")
        self._dataset, manifest = open_dataset(locate(data))
        if split not in manifest.splits:
            raise UsageError(f"{self._dataset} has no split '{split}'. It has: {', '.join(manifest.splits)}.")
        if transform and not manifest.schema.image:
            raise UsageError("transform is for images. Change other features in your loop.")
        self._place = _checked_place(rank, workers)
        self._config = _config_of(manifest.schema, batch_size, epochs, seed, settings)
        self.batch_size = self._config.batch_size
        self._epochs = epochs and self._config.epochs
        self._split = split
        self._is_training = split == "train"
        self._device = torch.device(device)
        self._transform = transform
        _require_plain_batches(self._dataset, manifest.schema)
        self._use(manifest)
        self._position = Position(self._geometry.steps_per_epoch, self._epochs)

    def _use(self, manifest: Manifest) -> None:
        require_files(self._dataset, manifest)
        versions.note_loader(self._dataset, manifest)
        self._manifest = manifest
        self._geometry = Geometry.of(self._config, manifest.splits[self._split].rows)
        self._opened: tuple[encoders.Loader, Feed] | None = None
        self.classes = list(manifest.classes)
        self.sizes = manifest.schema.sizes

    def __len__(self) -> int:
        """The steps of a whole pass."""
        return self._geometry.steps_per_epoch * (self._epochs or 1)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._position.steps_done // self._geometry.steps_per_epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch: all of it, or what a state that was just loaded has left of it."""
        self._position.set_epoch(epoch)

    @property
    def sampler(self) -> Loader | None:
        """Lightning tells the epoch only to a sampler."""
        return self if self._is_training else None

    @property
    def vocabulary(self) -> dict[str, list[Any]]:
        """The values of each categorical feature, by index. Index 0 is for the unseen and null, and holds None."""
        schema = self._manifest.schema
        return schema.vocabularies(encoding_files.read(self._manifest.encoding_root(self._dataset), schema.files))

    def state_dict(self) -> dict[str, Any]:
        """Give the number of steps that were yielded, with what they were steps of."""
        return {"step": self._position.steps_done, "data": self._manifest.fingerprint, "order": self._order_in_words()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after a state's step. It may come from any worker of a gang of any size."""
        step = state.get("step") if isinstance(state, Mapping) else None
        if not isinstance(step, numbers.Integral) or int(step) < 0:
            raise UsageError(f'A loader\'s state is like {{"step": 120}}, and this is {state!r:.100}.')
        if state.get("order", self._order_in_words()) != self._order_in_words():
            raise UsageError(
                f"The state is that of a loader with {state['order']}, and this one has {self._order_in_words()}. "
                "Rows would be skipped or repeated. Give the same, or start without the state."
            )
        if (fingerprint := state.get("data", self._manifest.fingerprint)) != self._manifest.fingerprint:
            begun_on = versions.with_fingerprint(self._dataset, self._manifest, fingerprint)
            if begun_on.fingerprint != fingerprint:
                raise UsageError(f"The state is that of other rows than {self._dataset} has. Give the same dataset.")
            self._use(begun_on)
        self._position = Position(self._geometry.steps_per_epoch, self._epochs, int(step))

    def __iter__(self) -> Iterator[Batch]:
        position = self._position if self._is_training else Position(self._geometry.steps_per_epoch, self._epochs)
        first, end = position.begin_pass()
        rank, workers = self._place or _place_in_gang()
        loader, feed = self._opened = self._opened or self._open(workers)
        with contextlib.closing(feed.batches(self._order(first, end, rank, workers))) as batches:
            for step, batch in zip(self._geometry.steps(first, end), batches, strict=True):
                rows = len(passes.even_share(step.samples, rank, workers))
                facts = {"weight": rows * workers / step.samples, "rows": rows, "epoch": step.epoch}
                tensors = self._finished(loader, batch)
                position.reach(step.number)
                yield Batch.of(tensors, facts | {"step": step.number - 1})
        position.end_pass(end)

    def _order(self, first: int, end: int, rank: int, workers: int) -> Iterator[order.MicroBatch]:
        split = self._manifest.splits[self._split]
        is_whole = order.shuffled_whole(split.group_bytes)
        for epoch, steps in itertools.groupby(self._geometry.steps(first, end), lambda step: step.epoch):
            in_order = order.EpochOrder(self._geometry, split.group_rows, self._config.seed, epoch, whole=is_whole)
            for step in steps:
                rows = passes.even_share(step.samples, rank, workers) or range(min(_FILLER_ROWS, step.samples))
                yield passes.rows_of(in_order, step, self._config.micro_batch, rows)

    def _open(self, workers: int) -> tuple[encoders.Loader, Feed]:
        config = self._config
        schema = self._manifest.schema
        transform = self._transform and self._seeded_transform
        loading = Loading(
            self._device,
            encoding_files.read(self._manifest.encoding_root(self._dataset), schema.files),
            config.image,
            Transforms(transform, transform),
            seed=config.seed,
            micro_batch=max(_FILLER_ROWS, ceil_div(config.batch_size, workers)),
        )
        masks = tuple(feature.name for feature in schema.features if feature.is_ragged)
        loader = encoders.Loader.of(schema, ModelCall(masks), loading)
        cores = int(os.getenv("OMP_NUM_THREADS") or host_cores())
        count = decoding_processes(config.loader, cores, cuda=self._device.type == "cuda")
        processes = LoaderProcesses(count) if count else None
        if processes:
            weakref.finalize(self, processes.close)
        processor = Processor(self._device, torch.float32, config.loader.threads or cores, processes)
        training = self._is_training
        return loader, Feed(self._dataset, self._manifest, self._split, loader, config, processor, training=training)

    def _seeded_transform(self, picture: Any) -> Any:
        """Each row has its own seed, so its augmentation does not depend on which worker has it."""
        assert self._transform is not None
        seed_generators(next(self._seeds))
        return self._transform(picture)

    def _finished(self, loader: encoders.Loader, batch: loaded.Batch) -> dict[str, Any]:
        schema = self._manifest.schema
        with kept_randomness() if self._transform else contextlib.nullcontext():
            assert batch.planned is not None
            seed_of = functools.partial(draws.stream_seed, self._config.seed, "row", batch.planned.epoch)
            self._seeds = itertools.cycle(map(seed_of, batch.planned.samples))
            tensors = encoders.by_name(schema, loader.inputs.finish(batch.inputs, training=self._is_training))
        if schema.label:
            targets = loader.targets.finish(batch.targets, training=self._is_training)
            labels = encoders.labels_of(targets)
            if isinstance(schema.label, NumberLabel):
                labels = labels.float() if schema.label.own_type == "float32" else labels.long()
            tensors[LABEL] = labels
            if isinstance(targets, encoders.Weighted):
                tensors[_ROW_WEIGHT] = targets.weights
        return tensors

    def _order_in_words(self) -> str:
        return f"split={self._split}, batch_size={self.batch_size}, seed={self._config.seed}"


def _require_plain_batches(dataset: Location, schema: Schema) -> None:
    if schema.is_chat:
        raise UsageError(
            f"{dataset} was prepared for finetune-chat. For a loop of your own, prepare it with features=."
        )
    taken = {LABEL: schema.label, _ROW_WEIGHT: schema.weight}
    taken |= {f"{feature.name}_mask": feature for feature in schema.features if feature.is_ragged}
    for feature in schema.features:
        if taken.get(feature.name):
            raise UsageError(
                f"A batch has its own {feature.name}. Prepare {dataset} with another name for that feature."
            )


def _config_of(schema: Schema, batch_size: int, epochs: int | None, seed: int, given: dict[str, Any]) -> RunConfig:
    """Give the settings with which `fit` has the same rows and augmentation for a model of one's own."""
    settings = flatten(given)
    if others := [name for name in settings if not name.startswith(("image.", "loader."))]:
        raise UsageError(f"A Loader has no {others[0]}. Of a run's settings, it takes image and loader.")
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise UsageError(f"batch_size is {batch_size!r}; use a whole number, 1 or more.")
    settings |= {"batch_size": batch_size, "micro_batch": passes.usual_micro_batch(batch_size), "seed": seed}
    config = resolve(CUSTOM, settings | ({} if epochs is None else {"epochs": epochs}))
    completed = recipe_of(config).completed(config, schema)
    completed |= whole_image_settings(config, schema, completed["image.size"])
    return resolve(CUSTOM, flatten(config.model_dump()) | completed)


def _checked_place(rank: int | None, workers: int | None) -> tuple[int, int] | None:
    if rank is None and workers is None:
        return None
    if rank is None and workers == 1:
        return 0, 1
    if not (isinstance(rank, numbers.Integral) and isinstance(workers, numbers.Integral) and 0 <= rank < workers):
        raise UsageError(f"rank={rank!r} is no place among workers={workers!r}. Give both, with ranks from 0.")
    return int(rank), int(workers)


def _place_in_gang() -> tuple[int, int]:
    """This is asked only at the first batch, because a framework may join its group after the loader was made."""
    places = [
        (int(os.environ[rank]), int(os.environ[size])) for rank, size in _PLACES if {rank, size} <= set(os.environ)
    ]
    rank, workers = places[0] if places else (0, 1)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, workers = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if workers > 1:
        _require_lightning_to_share(workers)
    return rank, workers


def _require_lightning_to_share(workers: int) -> None:
    """By default each of Lightning's processes trains alone, and would do so on only its share of the rows."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in _LIGHTNING:
            if frame.f_locals["self"].world_size == 1:
                raise UsageError(
                    f"There are {workers} workers, and Lightning's Trainer trains on one. Give it strategy='ddp', and "
                    f"devices and num_nodes whose product is {workers}. Where a worker sees one GPU, devices is 1."
                )
            return
