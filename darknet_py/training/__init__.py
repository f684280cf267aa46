"""Training: everything that C Darknet does around the losses, which are in `layers`.

An update, which C also calls an iteration, is one step of the optimiser on `batch` pictures. The batch goes through the
network in `subdivisions` mini-batches, whose gradients add up. A run is `max_batches` updates, and has no epochs.

`train.py` settles what a run will do, from `options.py`, `resuming.py` and `recipe.py`. The `Trainer` in `trainer.py`
then repeats the update of `update.py`, which takes its pictures from `loader.py` and `augmentation.py`, its learning
rate from `schedule.py` and its step from `optimizer.py`.
"""
