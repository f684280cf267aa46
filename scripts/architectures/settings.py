"""The [net] sections: input size and training recipe."""

from .builder import Options, Settings, Value

# The COCO schedules of the published detectors. Each one divides the learning rate by ten at its steps.
YOLOV2_SCHEDULE: Options = {"max_batches": 500_200, "steps": (400_000, 450_000)}
YOLOV4_SCHEDULE: Options = {"max_batches": 500_500, "steps": (400_000, 450_000)}
LONG_SCHEDULE: Options = {"max_batches": 2_000_200, "steps": (1_600_000, 1_800_000)}


def batch_and_input(size: int, batch: int, subdivisions: int = 1) -> Settings:
    heading = "Images per update, and the parts they are split into to save memory"
    if batch == 1:
        heading += "; raise both to train"
    return {
        heading: {"batch": batch, "subdivisions": subdivisions},
        "Input": {"width": size, "height": size, "channels": 3},
    }


def detector_training(
    learning_rate: float,
    schedule: Options,
    *,
    momentum: float = 0.9,
    burn_in: int = 1000,
    ema_alpha: float | None = None,
    **augmentation: Value,
) -> Settings:
    averaging = {} if ema_alpha is None else {"ema_alpha": ema_alpha}
    return {
        "Optimizer": {"momentum": momentum, "decay": 0.0005, **averaging},
        "Schedule": {
            "learning_rate": learning_rate,
            "burn_in": burn_in,
            "policy": "steps",
            **schedule,
            "scales": (0.1, 0.1),
        },
        "Augmentation": {"angle": 0, "saturation": 1.5, "exposure": 1.5, "hue": 0.1, **augmentation},
    }


def classifier_training(max_batches: int, *, burn_in: int = 0, **augmentation: Value) -> Settings:
    warm_up = {"burn_in": burn_in} if burn_in else {}
    return {
        "Optimizer": {"momentum": 0.9, "decay": 0.0005},
        "Schedule": {"learning_rate": 0.1, **warm_up, "policy": "poly", "power": 4, "max_batches": max_batches},
        "Augmentation": augmentation,
    }


def yolov1_training(warm_up: tuple[tuple[int, float], ...], colour: float) -> Settings:
    """There was no burn-in yet, so the rate climbs in steps before it falls."""
    steps, scales = zip(*warm_up, (20_000, 0.1), (30_000, 0.1), strict=True)
    return {
        "Optimizer": {"momentum": 0.9, "decay": 0.0005},
        "Schedule": {
            "learning_rate": 0.0005,
            "policy": "steps",
            "max_batches": 40_000,
            "steps": steps,
            "scales": scales,
        },
        "Augmentation": {"saturation": colour, "exposure": colour, "hue": 0.1},
    }
