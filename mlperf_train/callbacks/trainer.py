"""Time the Trainer of Hugging Face's transformers."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError('log_trainer needs transformers: pip install "transformers[torch]"') from error

from mlperf_train.callbacks.timer import Timer, missing_metric, optimizer_values

_ARGUMENTS = (
    *("gradient_accumulation_steps", "per_device_train_batch_size", "max_grad_norm", "label_smoothing_factor"),
    *("bf16", "fp16", "torch_compile", "seed"),
)


def log_trainer(trainer: Trainer, logdir: str | os.PathLike[str], **options: Any) -> None:
    """Add a callback that logs `trainer.train()` and stops it at the target. `options` are those of RunLog.

    Trainer tells no callback of an exception, so this also wraps `train`.
    """
    if not isinstance(trainer, Trainer):
        raise ValueError(f"log_trainer needs a transformers.Trainer first, not {type(trainer).__name__}")
    callback = _TrainerLog(trainer, logdir, options)
    trainer.add_callback(callback)
    trainer.train = callback.ending_the_log(trainer.train)  # type: ignore[method-assign]


class _TrainerLog(TrainerCallback):
    def __init__(self, trainer: Trainer, logdir: str | os.PathLike[str], options: dict[str, Any]) -> None:
        if isinstance(metric := options.get("metric"), str):
            options = options | {"metric": metric.removeprefix("eval_")}
        self._trainer, self._timer, self._key = trainer, Timer(logdir, options), f"eval_{options['metric']}"
        self._reported: list[str] = []  # By the evaluation in progress, which reports once for each data set.
        self._is_about_to_start = self._is_due = self._was_trained = False

    def ending_the_log(self, train: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(train)
        def train_and_end(*arguments: Any, **options: Any) -> Any:
            # Trainer forgets its earlier steps, but the model keeps what it learnt.
            self._was_trained = self._trainer.state.global_step > 0 and self._trainer.model_init is None
            try:
                return train(*arguments, **options)
            except BaseException as error:
                self._timer.end(error)
                raise

        return train_and_end

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.eval_strategy == "no":
            raise ValueError('a time to train needs evaluations: set eval_strategy to "steps" or "epoch"')
        if args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size restarts the training, which cannot be timed: set a batch size")
        self._is_about_to_start = True

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The clock starts here, after any `eval_on_start` and before the first batch is read."""
        self._require_metric()
        trainer, timer, loader = self._trainer, self._timer, parts["train_dataloader"]
        accumulation = args.gradient_accumulation_steps
        split = args.train_batch_size * accumulation if trainer.accelerator.split_batches else None
        self._batch = timer.global_batch_size or split or trainer.get_total_train_batch_size(args)
        if self._is_about_to_start:
            self._is_about_to_start = False
            derived = self._hyperparameters(args, state, parts["optimizer"])
            timer.start(self._batch, derived, state.is_world_process_zero, self._was_trained or state.global_step > 0)
        try:
            timer.begin_epoch(min(trainer.num_examples(loader), len(loader) * self._batch / accumulation))
        except TypeError:  # A stream has no length.
            timer.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._require_metric()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._timer.count(self._batch)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_evaluate and not control.should_log:  # Otherwise the loss comes first.
            self._timer.evaluating(state.epoch)
        self._is_due = control.should_evaluate

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._timer.is_running and not self._timer.is_evaluating and "loss" in logs:
            self._timer.trained(logs["loss"], state.epoch)
            control.should_training_stop |= not self._timer.is_running
            if control.should_evaluate:
                self._timer.evaluating(state.epoch)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if self._timer.is_running and self._is_due:
            self._timer.evaluating(state.epoch)
            self._reported += metrics
            if self._key in metrics:
                self._timer.evaluated(metrics[self._key])
                self._is_due, self._reported = False, []
                control.should_training_stop |= not self._timer.is_running

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._require_metric()
        self._timer.end()

    def _require_metric(self) -> None:
        if self._timer.is_evaluating:
            reported, self._reported = self._reported, []
            raise missing_metric(self._key, reported)

    def _hyperparameters(self, args: Any, state: Any, optimizer: Any) -> dict[str, Any]:
        found = {name: getattr(args, name, None) for name in _ARGUMENTS} | {"max_steps": state.max_steps}
        if getattr(self._trainer, "_created_lr_scheduler", False):  # A schedule of the user's ignores the arguments.
            found |= {"lr_scheduler_type": args.lr_scheduler_type}
            found |= {"warmup_steps": args.get_warmup_steps(state.max_steps)}
        return found | optimizer_values(optimizer)
