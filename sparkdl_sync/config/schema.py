"""Every setting of a run. docs/settings.md describes them for users."""

from __future__ import annotations

import math
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, field_validator, model_validator

from sparkdl_sync.config import metric_names
from sparkdl_sync.errors import did_you_mean


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([smhd]?)\s*", value)
    if match is None:
        raise ValueError("Input should be seconds, or a time such as 90s, 30m, 8h or 2d")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _metric(value: object) -> object:
    if value == "none":
        return None
    if not isinstance(value, str) or value == "auto":
        return value
    end, colon, name = value.rpartition(":")
    if colon and end not in ("min", "max"):
        raise ValueError("Input should be a metric's name, with min: or max: before it")
    return end + colon + metric_names.full_name(name.strip())


def _class_name(value: object) -> object:
    return value if value is None or isinstance(value, (list, dict)) else str(value)


def _bound(value: object) -> float | str:
    """A bound is a number, or a text such as <=0.2 that also says on which side the metric must lie."""
    match = re.fullmatch(r"\s*([<>]=)?\s*([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*", str(value))
    if match is None or not math.isfinite(float(match[2])):
        raise ValueError("Input should be a number, or a bound such as <=0.2 or >=0.9")
    return f"{match[1]}{float(match[2])}" if match[1] else float(match[2])


Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0)]
Amount = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0)]
Positive = Annotated[Amount, Field(gt=0)]
Limit = Annotated[float | str, BeforeValidator(_bound)]
_SIDES = TypeAdapter(tuple[Annotated[Count, Field(ge=8, le=2048)], ...])
Backend = Literal["auto", "horovod", "torch"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
# Our own architectures, each with the file that holds its source.
SOURCE_FILES = {"small-resnet": "small_resnet.py", "small-convnet": "small_convnet.py"}
_TORCHVISION = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
ARCHITECTURES = (*SOURCE_FILES, *_TORCHVISION)
# A user's own model has this name.
CUSTOM = "custom"
TABM = "tabm"

# These only place, watch or end the work. Every other setting defines the result.
PLACEMENT = frozenset(
    {
        "backend",
        "device",
        "shard",
        "device_memory_mb",
        "cuda_graph",
        "activation_checkpointing",
        "max_steps",
        "checkpoint",
        "loader",
        "require",
        "recovery",
        "budget",
        "exchange",
        "noise_every",
        "metrics",
        "track",
    }
)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LearningRate(Section):
    base: Positive = 0.1
    base_batch: Count = 256
    scaling: Literal["linear", "sqrt", "none"] = "linear"
    warmup: Literal["gradual", "constant", "none"] = "gradual"
    warmup_epochs: Amount = 5
    warmup_from: Amount | None = None  # None is `base`
    warmup_steps: Natural = 0  # If set, the warmup lasts so many steps and starts at zero.
    decay: Literal["steps", "cosine", "polynomial"] = "steps"
    power: Positive = 2
    decay_epochs: tuple[Positive, ...] = ()
    decay_fractions: tuple[Annotated[Positive, Field(lt=1)], ...] = ()
    decay_factor: Annotated[Positive, Field(le=1)] = 0.1


class Optimizer(Section):
    name: Literal["sgd", "adamw", "lars", "lamb", "muon"] = "sgd"
    momentum: Annotated[Amount, Field(lt=1)] = 0.9
    nesterov: bool = True
    weight_decay: Amount = 1e-4
    trust: Positive = 0.001
    adamw_lr: Positive = 0.003


class Growth(Section):
    """`batch_size=auto` stands for `enabled`, with a first batch of lr.base_batch."""

    enabled: bool = False
    max_batch: Count = 8192


class Image(Section):
    pipeline: Literal["photo", "small"] = "photo"
    size: int | tuple[int, int] | None = None
    centre_crop: bool = True
    crop_fraction: Annotated[Positive, Field(le=1)] | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    decoder: Literal["threads", "device"] = "threads"
    augment: bool = True
    plain_epochs: Natural = 0
    flip: bool = False
    shift: Annotated[Natural, Field(le=64)] = 2
    randaugment: Annotated[Amount, Field(le=30)] = 0
    erase: Annotated[Amount, Field(le=1)] = 0
    mean: tuple[Amount, Amount, Amount] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)

    @field_validator("size", mode="before")
    @classmethod
    def _one_or_two_sides(cls, value: object) -> object:
        """A square is kept as one number, so that it has one spelling in a run's settings."""
        if value is None:
            return None
        given = re.split("[,x]", value) if isinstance(value, str) else value
        sides = _SIDES.validate_python(given if isinstance(given, (list, tuple)) else [given])
        if len(sides) not in (1, 2):
            raise ValueError("Input should be one number, or a height and a width such as 240,320")
        return sides[0] if sides[0] == sides[-1] else sides

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the model's input."""
        return self.size if isinstance(self.size, tuple) else (self.size or 224, self.size or 224)

    @property
    def centre_fraction(self) -> float:
        """The part of each side that a centre crop keeps. For photographs it is by default 224 of 256."""
        return self.crop_fraction or {"photo": 0.875, "small": 1.0}[self.pipeline]


class Finetune(Section):
    mode: Literal["none", "head", "full"] = "none"
    weights: Annotated[str, Field(min_length=1)] | None = None
    body_lr: Positive = 0.05


class Data(Section):
    image_column: str | None = None
    label_column: str | None = None
    features: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    weight_column: str | None = None
    task: Literal["auto", "classification", "regression"] = "auto"


class Split(Section):
    """How a table's rows are held out, where that is not at random."""

    time: Annotated[str, Field(min_length=1)] | None = None
    group: Annotated[str, Field(min_length=1)] | None = None
    fraction: Annotated[Positive, Field(lt=1)] | None = None

    @property
    def column(self) -> str | None:
        return self.time or self.group


class Text(Section):
    max_tokens: Count = 256


class Lora(Section):
    rank: Annotated[Count, Field(le=1024)] | None = None
    alpha: Positive = 32
    dropout: Annotated[Amount, Field(lt=1)] = 0
    layers: tuple[str, ...] = ()  # By default, all the linear ones but the last.


class Tabular(Section):
    """The model and the loss of the recipe `tabular`."""

    width: Annotated[Count, Field(le=8192)] = 128
    depth: Annotated[Count, Field(le=32)] = 2
    dropout: Annotated[Amount, Field(lt=1)] = 0
    members: Annotated[Count, Field(le=64)] = 4
    embedding: Annotated[Count, Field(ge=2, le=256)] = 12
    bins: Annotated[Count, Field(le=1024)] = 128
    loss: Literal["auto", "poisson", "tweedie", "quantile"] = "auto"
    power: Annotated[Amount, Field(gt=1, lt=2)] = 1.5
    quantile: Annotated[Positive, Field(lt=1)] = 0.5


class Checkpoint(Section):
    every_steps: Count | None = None
    every_seconds: Annotated[Positive, BeforeValidator(_seconds)] | None = None  # None goes by a checkpoint's cost
    keep: Count = 3


class Recovery(Section):
    retries: Natural = 20
    stall_seconds: Positive = 120
    storage_seconds: Amount = 600


class Budget(Section):
    time: Annotated[Positive, BeforeValidator(_seconds)] | None = None
    gpu_hours: Positive | None = None


class Exchange(Section):
    shared_memory: bool = True
    bucket_mb: Positive = 25
    follow_pace: bool = True


class Loader(Section):
    processes: Annotated[Natural, Field(le=256)] | None = None
    threads: Annotated[Count, Field(le=256)] | None = None
    prefetch_mb: Count = 256
    memory_mb: Count = 1024
    cache_mb: Natural = 0


class Bound(NamedTuple):
    limit: float
    side: str  # of the limit, "<" or ">", or empty where the metric's own direction decides


class Require(Section):
    """Bounds on the metrics of the model to export."""

    # Any other metric may be required too.
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Limit | None] = Field(init=False)

    val_top1: Limit | None = None
    val_top5: Limit | None = None
    val_count: Limit | None = None
    val_loss: Limit | None = None
    val_mae: Limit | None = None
    val_mse: Limit | None = None
    train_loss: Limit | None = None
    no_worse_than: Annotated[str, Field(min_length=1)] | None = None  # another run

    @field_validator("val_top1", "val_top5")
    @classmethod
    def _fraction(cls, value: float | str | None) -> float | str | None:
        if isinstance(value, float) and not 0 <= value <= 1:
            raise ValueError("Input should be a fraction, from 0 to 1")
        return value

    def bounds(self) -> dict[str, Bound]:
        return {
            name: Bound(float(given[2:]), given[0]) if isinstance(given, str) else Bound(given, "")
            for name, given in self.model_dump(exclude_none=True, exclude={"no_worse_than"}).items()
        }


class RunConfig(Section):
    domain: str = "images"  # "table", "text", "chat", or the kind of a registered recipe
    model: str = "resnet50"
    epochs: Count = 90
    min_steps: Count | None = None
    balance: bool = False
    batch_size: Count = 256
    micro_batch: Count = 32
    lanes: Count | None = None
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    exact: bool = False
    precision: Precision = "auto"
    label_smoothing: Annotated[Amount, Field(lt=1)] = 0
    mixup: Amount = 0
    cutmix: Amount = 0
    ema: Annotated[Positive, Field(lt=1)] | None = None
    clip_norm: Positive | None = None
    best: Annotated[str | None, BeforeValidator(_metric)] = None
    positive: Annotated[str | None, BeforeValidator(_class_name)] = None
    patience: Count | None = None
    hurdles: tuple[tuple[Annotated[Positive, Field(lt=1)], float], ...] = ()  # each a part of the run, and a value
    metrics: tuple[str, ...] = ()
    local_steps: Count = 1
    updates: Literal["synchronous", "hogwild"] = "synchronous"
    compile: bool = False
    compression: Literal["none", "float16", "powersgd"] = "none"
    compression_rank: Annotated[Count, Field(le=256)] = 4
    init_from: Annotated[str, Field(min_length=1)] | None = None
    lr: LearningRate = LearningRate()
    optimizer: Optimizer = Optimizer()
    growth: Growth = Growth()
    image: Image = Image()
    text: Text = Text()
    lora: Lora = Lora()
    tabular: Tabular = Tabular()
    data: Data = Data()
    split: Split = Split()
    finetune: Finetune = Finetune()

    backend: Backend = "auto"
    device: Device = "auto"
    shard: Literal["auto", "none", "optimizer", "all"] = "auto"
    device_memory_mb: Count | None = None
    cuda_graph: bool = True
    activation_checkpointing: bool = False
    max_steps: Count | None = None
    noise_every: Natural = 5
    track: tuple[Literal["mlflow", "tensorboard"], ...] = ()
    checkpoint: Checkpoint = Checkpoint()
    loader: Loader = Loader()
    exchange: Exchange = Exchange()
    require: Require = Require()
    recovery: Recovery = Recovery()
    budget: Budget = Budget()

    @property
    def lane_count(self) -> int:
        return self.lanes or self.largest_batch // self.micro_batch

    @property
    def largest_batch(self) -> int:
        doublings = max(1, self.growth.max_batch // self.batch_size).bit_length() - 1 if self.growth.enabled else 0
        return self.batch_size << doublings

    @property
    def needs_plain_gradients(self) -> bool:
        """Whether workers keep something of their own between steps, which loss scaling would spoil."""
        return self.compression == "powersgd" or self.local_steps > 1

    @property
    def may_merge(self) -> bool:
        """Whether the settings let one pass take several micro-batches, which changes the rounding and the shapes."""
        return not (self.exact or self.growth.enabled or self.compile or self.mixup or self.cutmix)

    @property
    def can_measure_noise(self) -> bool:
        return self.batch_size > self.micro_batch and not self.needs_plain_gradients

    @property
    def noise_interval(self) -> int:
        """The noise scale is measured every so many steps, or never if this is 0."""
        if not self.can_measure_noise:
            return 0
        return 1 if self.growth.enabled else self.noise_every

    @property
    def is_custom(self) -> bool:
        return self.model == CUSTOM

    @property
    def kind(self) -> str:
        """The name of the recipe in the registry. A user's own model has one recipe for every sort of data."""
        return CUSTOM if self.is_custom else self.domain

    @property
    def is_of_transformers(self) -> bool:
        """Whether `model` is a Hugging Face name or folder, whose tokenizer goes into the dataset."""
        return self.domain in ("text", "chat")

    @property
    def is_pretrained(self) -> bool:
        return self.finetune.mode != "none"

    @property
    def starts_at_shares(self) -> bool:
        """Whether a new last layer begins with the share of each class. Other models begin as their authors' do."""
        return self.balance or self.is_pretrained or self.model == TABM

    @property
    def keeps_best(self) -> bool:
        """Whether the best weights are exported, and not the last."""
        return self.best is not None or self.patience is not None

    @property
    def best_metric(self) -> str | None:
        """The full name of the metric that `best` names, with no direction."""
        return None if self.best in (None, "auto") else str(self.best).rpartition(":")[2]

    @property
    def named_metrics(self) -> dict[str, str]:
        """The full name of each metric that a setting asks for, with the words of that setting."""
        named = {metric_names.full_name(name): f"metrics={name}" for name in self.metrics}
        if self.best_metric:
            named[self.best_metric] = f"best={self.best}"
        return named | {name: f"require.{name}" for name in self.require.bounds()}

    def obstacle_to_sharding(self, level: str) -> str | None:
        """Name a setting that does not go with a level of sharding, if there is one."""
        obstacles = {
            "compression=powersgd": self.compression == "powersgd",
            "local_steps": self.local_steps > 1,
            "compression=float16": level == "all" and self.compression == "float16",
            "compile=true": level == "all" and self.compile,
            "require.no_worse_than": level == "all" and self.require.no_worse_than,
        }
        return next(filter(obstacles.get, obstacles), None)

    def result_settings(self) -> dict[str, Any]:
        """The settings that define the result, by dotted name."""
        return flatten(self.model_dump(mode="json", exclude=set(PLACEMENT)))

    @model_validator(mode="after")
    def _consistent(self) -> RunConfig:
        batch = self.batch_size
        micro = self.micro_batch
        if batch < micro:
            raise ValueError(
                f"batch_size={batch} is smaller than micro_batch={micro}; "
                f"use batch_size={micro}, or lower micro_batch too."
            )
        if batch % micro:
            below = batch // micro * micro
            raise ValueError(
                f"batch_size={batch} is not a multiple of micro_batch={micro}; use {below} or {below + micro}."
            )
        if self.lane_count > (most := self.largest_batch // micro):
            raise ValueError(f"lanes={self.lanes} exceeds the micro-batches in a step; use {most}.")
        if self.split.time and self.split.group:
            raise ValueError("split goes by time or by group; keep one of them.")
        if self.split.fraction and not self.split.column:
            raise ValueError("split.fraction goes with split.time or split.group. Otherwise a tenth is held out.")
        self._check_exchange()
        self._check_metrics()
        self._check_augmentation()
        if self.domain != "images":
            self._check_rows_recipe()
        elif not (self.model in ARCHITECTURES or self.is_custom or self.is_pretrained):
            raise ValueError(
                f"There is no model '{self.model}'.{did_you_mean(self.model, ARCHITECTURES)} "
                f"Use one of {', '.join(ARCHITECTURES)}; the recipe finetune takes any of timm's."
            )
        if self.is_pretrained and self.is_custom:
            raise ValueError("finetune.mode needs a timm model; freeze layers of your own with requires_grad_(False).")
        if self.is_pretrained and self.init_from and self.finetune.weights:
            raise ValueError("init_from and finetune.weights both give the starting weights; keep one of them.")
        # Batch norm needs more than one value a channel, and an epoch can end on a single image.
        if self.model in _TORCHVISION and max(self.image.shape) <= 32:
            raise ValueError(
                f"image.size={self.image.size} is too small for model={self.model}; "
                "use 33 or more, or model=small-resnet."
            )
        return self

    def _check_augmentation(self) -> None:
        distorts = self.image.randaugment or self.image.erase
        if distorts and self.image.decoder == "device":
            raise ValueError("image.randaugment and image.erase run on the CPU; leave image.decoder out.")
        if (distorts or self.cutmix) and self.finetune.mode == "head":
            raise ValueError("cutmix, image.randaugment and image.erase need finetune.mode=full.")

    def _check_metrics(self) -> None:
        if self.hurdles and not self.best_metric:
            raise ValueError("hurdles are values of the metric that best names; give that too, as in best=val_loss.")
        if str(self.best_metric).startswith("train_") or self.best_metric == "val_count":
            raise ValueError(f"best={self.best} does not measure the model on the validation split; use val_loss.")
        for name, setting in self.named_metrics.items():
            # A user's own model may come with other metrics, as functions.
            if name not in metric_names.KNOWN and not (self.is_custom and not setting.startswith("metrics")):
                raise ValueError(
                    f"{setting} names no metric.{did_you_mean(name, metric_names.KNOWN)} "
                    f"The built-in ones are top1, loss, {', '.join(metric_names.BUILT_IN)}."
                )

    def _check_rows_recipe(self) -> None:
        if self.domain == "table" and self.model != TABM:
            raise ValueError(f"The recipe tabular has only model={TABM}. Give a model of your own to sds.fit.")
        if self.domain == CUSTOM:
            raise ValueError(f"domain={CUSTOM} is not needed. Give a model of your own to sds.fit, in Python.")
        if self.is_pretrained or self.is_custom or self.mixup:
            raise ValueError(f"finetune.mode, mixup and model={CUSTOM} do not go with domain={self.domain}.")

    def _check_exchange(self) -> None:
        if self.shard in ("optimizer", "all") and (obstacle := self.obstacle_to_sharding(self.shard)):
            raise ValueError(f"shard={self.shard} does not go with {obstacle}; leave one of them out.")
        if self.ema and self.local_steps > 1:
            raise ValueError("ema needs the same weights on all workers; leave out local_steps and updates=hogwild.")
        if self.updates == "hogwild" and (self.exact or self.compression != "none" or self.growth.enabled):
            raise ValueError("updates=hogwild goes with none of exact=true, compression and batch_size=auto.")
        if self.updates == "hogwild" and (self.device != "cpu" or self.local_steps == 1):
            raise ValueError("updates=hogwild needs device=cpu, and local_steps of 2 or more; leave those out.")
        if self.exact and self.precision == "float16":
            raise ValueError("exact=true cannot sum the scaled gradients of precision=float16; use bfloat16.")
        if self.exact and self.compression == "float16":
            raise ValueError("exact=true cannot sum in compression=float16; use compression=powersgd.")
        if self.needs_plain_gradients and self.precision == "float16":
            raise ValueError("compression=powersgd and local_steps cannot scale the loss; use precision=auto.")
        if self.local_steps > 1 and (self.exact or self.compression != "none"):
            raise ValueError("local_steps goes with neither exact=true nor compression; choose one of them.")
        if self.growth.enabled and not self.can_measure_noise:
            raise ValueError(
                "batch_size=auto measures the noise in whole gradients of two or more micro-batches; "
                "use it without compression=powersgd and local_steps, or give a number."
            )


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one mapping with dotted names."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
