"""[net]: the input's shape and the training recipe."""

from typing import Annotated, ClassVar, Literal

from ..formats.keys import Between, Count, Inert, Length, NotTrained, Padding, Settings, TrainingOnly
from .spec import Shape

Policy = Literal["constant", "steps", "step", "exp", "poly", "sigmoid", "sgdr", "random"]
Share = Annotated[float, Between(0, 1)]
AdamBeta = Annotated[float, Between(0, 0.99999999)]
Factor = Annotated[float, Between(0.001, 1000)]


class NetOptions(Settings):
    """The keys of [net], with C's defaults. It is the first section of a cfg, and is not a layer."""

    names: ClassVar[tuple[str, ...]] = ("net", "network")

    width: Length | None = None
    height: Length | None = None
    channels: Count | None = None
    inputs: Count | None = None  # a flat input, in place of the three above
    letter_box: bool = False

    # Batches and the optimiser
    batch: TrainingOnly[Count] = 1
    subdivisions: TrainingOnly[Count] = 1
    max_batches: TrainingOnly[int] = 0
    momentum: TrainingOnly[Share] = 0.9
    decay: TrainingOnly[Share] = 0.0001
    adam: TrainingOnly[bool] = False
    B1: TrainingOnly[AdamBeta] = 0.9
    B2: TrainingOnly[AdamBeta] = 0.999
    eps: TrainingOnly[Share] = 0.000001
    ema_alpha: TrainingOnly[Share] = 0
    loss_scale: Inert[float] = 1

    # The learning rate
    learning_rate: TrainingOnly[Annotated[float, Between(0, 1_000_000)]] = 0.001
    policy: TrainingOnly[Policy] = "constant"
    burn_in: TrainingOnly[int] = 0
    power: TrainingOnly[float] = 4
    steps: TrainingOnly[tuple[int, ...]] = ()
    scales: TrainingOnly[tuple[float, ...]] = ()
    step: TrainingOnly[Annotated[int, Between(1, 2**31)]] = 1
    scale: TrainingOnly[float] = 1
    gamma: TrainingOnly[float] = 1
    learning_rate_min: TrainingOnly[float] = 0.00001
    sgdr_cycle: TrainingOnly[Annotated[int, Between(0, 2**31)] | None] = None
    sgdr_mult: TrainingOnly[Count] = 2

    # Augmentation
    flip: TrainingOnly[bool] = True
    hue: TrainingOnly[float] = 0
    saturation: TrainingOnly[Factor] = 1
    exposure: TrainingOnly[Factor] = 1
    blur: TrainingOnly[Padding] = 0
    gaussian_noise: TrainingOnly[Padding] = 0
    mixup: TrainingOnly[int] = 0
    cutmix: TrainingOnly[bool] = False
    mosaic: TrainingOnly[bool] = False
    mosaic_bound: TrainingOnly[bool] = False
    resize_step: TrainingOnly[Length] = 32
    angle: TrainingOnly[float] = 0
    aspect: TrainingOnly[Factor] = 1
    min_crop: TrainingOnly[Length | None] = None
    max_crop: TrainingOnly[Length | None] = None
    label_smooth_eps: TrainingOnly[float] = 0

    # Rarer training methods
    adversarial_lr: TrainingOnly[float] = 0
    attention: NotTrained[bool] = False
    try_fix_nan: TrainingOnly[bool] = False
    weights_reject_freq: NotTrained[int] = 0
    equidistant_point: NotTrained[int] = 0
    badlabels_rejection_percentage: NotTrained[float] = 0
    num_sigmas_reject_badlabels: NotTrained[float] = 0
    contrastive: NotTrained[bool] = False
    contrastive_jit_flip: Inert[bool] = False
    contrastive_color: Inert[bool] = False
    unsupervised: NotTrained[bool] = False
    time_steps: NotTrained[int] = 1
    track: NotTrained[bool] = False
    augment_speed: Inert[int] = 2
    sequential_subdivisions: Inert[int | None] = None
    seq_scales: Inert[tuple[float, ...]] = ()
    dynamic_minibatch: TrainingOnly[bool] = False

    # How C runs and what it prints, with no effect on any result
    use_cuda_graph: Inert[bool] = False
    optimized_memory: Inert[int] = 0
    workspace_size_limit_MB: Inert[float] = 1024
    max_chart_loss: Inert[float] = 20
    show_receptive_field: Inert[bool] = False

    @property
    def input_shape(self) -> Shape | None:
        if self.width and self.height and self.channels:
            return Shape(self.channels, self.height, self.width)
        return Shape(self.inputs, 1, 1) if self.inputs else None

    @property
    def mini_batch(self) -> int:
        """The number of pictures in one forward pass. An update adds up the gradients of `subdivisions` of those."""
        return max(self.batch // self.subdivisions, 1)

    @property
    def batch_size(self) -> int:
        """The pictures in one update, which is `batch` only if `subdivisions` divides it."""
        return self.mini_batch * self.subdivisions

    # C keeps these three in one number: 1 is mixup, 2 cutmix, 3 mosaic, and 4 both of the last two. The key `mixup` may
    # give that number, and the keys `cutmix` and `mosaic` override it (parse_net_options).

    @property
    def has_mosaic(self) -> bool:
        return self.mosaic or (self.mixup in (3, 4) and not self.cutmix)

    @property
    def has_cutmix(self) -> bool:
        return self.cutmix or (self.mixup in (2, 4) and not self.mosaic)

    @property
    def has_mixup(self) -> bool:
        return self.mixup == 1 and not (self.mosaic or self.cutmix)
