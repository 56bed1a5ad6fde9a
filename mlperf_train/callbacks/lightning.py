"""Time Lightning's `Trainer.fit`."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError:
    try:
        from pytorch_lightning import Callback  # type: ignore[assignment]
    except ModuleNotFoundError as error:
        raise ImportError("LightningLog needs Lightning: pip install lightning") from error

from mlperf_train.callbacks.timer import Timer, missing_metric, optimizer_values
from mlperf_train.loop.values import number


class LightningLog(Callback):
    """Log `fit` and stop it at the target. `options` are those of RunLog; `metric` is a name given to `self.log`."""

    def __init__(self, logdir: str | os.PathLike[str], **options: Any) -> None:
        self._timer, self._metric = Timer(logdir, options), options["metric"]
        self._loss, self._batches = None, 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """The clock starts here, after the sanity check."""
        if trainer.fast_dev_run:
            return
        if not trainer.enable_validation:
            raise ValueError(
                "a time to train needs evaluations: give fit a validation loader and the module a validation_step, "
                "and keep limit_val_batches above 0"
            )
        batch = round(self._sizes(trainer)[0] * trainer.accumulate_grad_batches)
        continued = trainer.ckpt_path is not None or trainer.global_step > 0
        self._timer.start(batch, _hyperparameters(trainer, module), trainer.is_global_zero, continued)
        self.on_train_epoch_start(trainer, module)  # A training that resumes within an epoch skips that hook.

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._timer.is_running:
            self._batch, epoch_size = self._sizes(trainer)  # The loader may be a new one.
            self._timer.begin_epoch(epoch_size)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._timer.is_running:
            self._timer.count(self._batch)
            self._batches = batch_idx + 1
            self._loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        """The last loss is read only here, where the host waits for the device in any case."""
        if not self._timer.is_running:
            return
        epoch = trainer.current_epoch + (self._batches / trainer.num_training_batches or 1)  # A stream has inf.
        loss, self._loss = self._loss, None
        if trainer.strategy.reduce_boolean_decision(getattr(loss, "ndim", None) == 0, all=True):
            # Lightning has divided it by the accumulation.
            self._timer.trained(number("the loss", loss) * trainer.accumulate_grad_batches, epoch)
        self._timer.evaluating(epoch)
        trainer.should_stop |= not self._timer.is_running

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not self._timer.is_evaluating:
            return
        metrics, strategy = trainer.callback_metrics, trainer.strategy
        own = number(self._metric, metrics[self._metric]) if self._metric in metrics else None
        quality, reported = strategy.broadcast((own, list(metrics)))
        if quality is None:
            raise missing_metric(self._metric, reported)
        agrees = own is None or math.isnan(quality) or math.isclose(own, quality, rel_tol=1e-6)
        if not strategy.reduce_boolean_decision(agrees, all=True):
            raise ValueError(
                f"each rank has its own {self._metric}, from its share of the data: log with sync_dist=True"
            )
        self._timer.evaluated(quality)
        trainer.should_stop |= not self._timer.is_running

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._timer.end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._timer.end(exception)

    def _sizes(self, trainer: Any) -> tuple[float, float]:
        """Return the samples of all ranks in one batch of the loader, and in an epoch."""
        if self._timer.global_batch_size:
            return self._timer.global_batch_size / trainer.accumulate_grad_batches, math.inf
        batches = getattr(trainer.train_dataloader, "batch_sampler", None)
        if not getattr(batches, "batch_size", None):
            raise ValueError("the training loader has no batch size, so pass global_batch_size= to LightningLog")
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        batch, epoch_size = batches.batch_size * replicas, math.inf  # type: ignore[union-attr]
        with suppress(TypeError, AttributeError):  # A stream has no length.
            epoch_size = len(batches.sampler) * replicas  # type: ignore[union-attr]
        return batch, epoch_size


def _hyperparameters(trainer: Any, module: Any) -> dict[str, Any]:
    """Of the module's own, only numbers are logged. Its text may be a path or a secret, and logs are shared."""
    found = {key: value for key, value in module.hparams.items() if _is_numeric(value)}
    seed = os.environ.get("PL_GLOBAL_SEED", "")  # seed_everything exports it.
    found |= {"seed": int(seed)} if seed.isdecimal() else {}
    found |= {
        "gradient_accumulation_steps": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "precision": trainer.precision,
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
    }
    return found | (optimizer_values(trainer.optimizers[0]) if trainer.optimizers else {})


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, Real)
