"""The base class of users' benchmarks. It needs a model, two data sets, a loss and a metric, and has all else."""

import inspect
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, default_collate

from mlperf_train.backends.base import Backend
from mlperf_train.data.datasets import DatasetShard, named_fields, own_randomness, seed_all
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample, Split
from mlperf_train.errors import InputError, users_code
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.interface.splittable import Splittable, Stage
from mlperf_train.interface.whole_model import WholeModel
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import AdamWOptions
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.weights.checkpoint import Shapes
from mlperf_train.weights.save import save_weights

_SPLITS = ("training", "evaluation")


class _OfThisProcess(dict[str, Any]):
    """It is pickled empty, so each rank builds its own data sets. They may be large, or hold open files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


@dataclass(frozen=True)
class DatasetInputs(Inputs):
    datasets: dict[str, Any] = field(default_factory=_OfThisProcess)


@dataclass(frozen=True)
class _Definition:
    defined_by: str


class DatasetBenchmark(Splittable[Any, DatasetInputs]):
    settings: DatasetSettings
    useful_workers = 8
    uses_every_weight = False

    # What every subclass implements

    @abstractmethod
    def datasets(self) -> tuple[Dataset[Any], Dataset[Any]]:
        """Return the training set and the evaluation set. Rank 0 calls this first, so it may download them."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Return a new model on the CPU, with its starting weights."""

    @abstractmethod
    def sample_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return one loss for each sample."""

    @abstractmethod
    def sample_metrics(self, model: nn.Module, batch: Batch) -> Tensor | tuple[Tensor, ...]:
        """Return one value for each sample, whose mean is the metric, or a numerator and a denominator for each."""

    # What a subclass may override

    def stack(self, samples: list[Any]) -> Any:
        """Turn a list of samples into tensors, as a `DataLoader`'s `collate_fn` does."""
        return default_collate(samples)

    @property
    def adamw(self) -> AdamWOptions:
        return AdamWOptions(self.settings.wd)

    @property
    def last_step(self) -> int:
        return self.settings.max_steps or self.steps_for(self.settings.numepochs)

    def learning_rate(self, step: int) -> float:
        return self.settings.lr * min(1, (step + 1) / max(1, self.settings.warmup_steps))

    def evaluation_steps(self) -> Iterator[int]:
        every = self.settings.eval_steps
        return count(every, every) if every else map(self.steps_for, count(1))

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        """Return real samples, since only the benchmark knows which values are valid. The warm-up is undone."""
        indices = torch.randint(len(self.inputs.train), (size,), generator=generator).tolist()
        return self.collate([{"split": "training", "index": index} for index in indices], None)

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        if training or type(self).synthetic_batch is not DatasetBenchmark.synthetic_batch:
            yield self.synthetic_batch(size, generator)
        else:  # Evaluation samples may have other fields or shapes.
            count = len(self.inputs.evaluation)
            yield self.collate([{"split": "evaluation", "index": index % count} for index in range(size)], None)

    def hyperparameters(self) -> dict[str, Any]:
        own_optimizer = type(self).build_optimizer is not Benchmark.build_optimizer
        return ({} if own_optimizer else self.adamw.log_values()) | {
            "opt_base_learning_rate": self.settings.lr,
            "opt_learning_rate_warmup_steps": self.settings.warmup_steps,
            "opt_learning_rate_training_steps": self.last_step,
            **({"opt_gradient_clip_norm": self.clip_norm} if self.clip_norm else {}),
        }

    # The engine's interface

    @classmethod
    def find_inputs(cls, settings: DatasetSettings, datadir: Path | None) -> DatasetInputs:
        probe = cls(settings, DatasetInputs(Split([]), Split([]), None), replicas=1)
        datasets, source = probe._datasets(), Path(inspect.getfile(cls))
        train, evaluation = (Split([DatasetShard(source, len(datasets[name]), name)]) for name in _SPLITS)
        return DatasetInputs(train, evaluation, None, datasets)

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        self._datasets()  # Build them before the clock starts, and before the loader's workers fork.

    def _datasets(self) -> dict[str, Any]:
        if not self.inputs.datasets:
            with users_code(self._name), own_randomness():
                seed_all(0)  # A random split must be the same on every rank and in every run.
                self.inputs.datasets.update(self._checked(self.datasets()))
        return self.inputs.datasets

    def _checked(self, pair: Any) -> dict[str, Any]:
        if not (isinstance(pair, tuple | list) and len(pair) == len(_SPLITS)):
            raise InputError(f"{self._name}: `datasets` must return the training set and the evaluation set")
        if pair[0] is pair[1]:
            raise InputError(f"{self._name} evaluates on its training set, which cannot measure what training learns")
        for name, dataset in zip(_SPLITS, pair, strict=True):
            if isinstance(dataset, IterableDataset) or not (
                isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
            ):
                raise InputError(
                    f"{self._name}: the {name} set is a {type(dataset).__name__}. It must have `__len__` and "
                    "`__getitem__`, since the engine chooses the order of the samples."
                )
            if not len(dataset):
                raise InputError(f"{self._name}: the {name} set is empty")
        return dict(zip(_SPLITS, pair, strict=True))

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        dataset, fetched = self._datasets()[samples[0]["split"]], []
        with users_code(self._name), own_randomness():
            for sample, seed in zip(samples, seeds or [each["index"] for each in samples], strict=True):
                seed_all(seed)
                fetched.append(dataset[sample["index"]])
            return named_fields(self.stack(fetched))

    def stages(self, mesh: Mesh, backend: Backend) -> list[Stage]:
        return [self.whole_model(backend.device, keeps_frozen=self.settings.sharding != "none")]

    def whole_model(self, device: torch.device, keeps_frozen: bool = False) -> WholeModel:
        with users_code(self._name), own_randomness():
            seed_all(int(torch.randint(2**62, ())))  # The engine seeds only torch's generator.
            model = self.model()
        if not (isinstance(model, nn.Module) and any(each.requires_grad for each in model.parameters())):
            raise InputError(f"{self._name}: `model` must return a torch module that has weights to train")
        if self.settings.sharding == "fsdp" and (scalars := [n for n, p in model.named_parameters() if not p.ndim]):
            raise InputError(f"{self._name}: FSDP cannot shard the scalar {scalars[0]}. Give it the shape (1,).")
        self._shapes = {name: tuple(p.shape) or (1,) for name, p in model.named_parameters() if p.requires_grad}
        self._saved_as = _saved_names(model)
        return WholeModel(model, self._forward, device, keeps_frozen)

    def _forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        size, own = len(batch["real"]), {name: tensor for name, tensor in batch.items() if name != "real"}
        if torch.is_grad_enabled():
            return (self._per_sample("sample_losses", self.sample_losses(model, own), size).float().sum(),)
        outputs = self.sample_metrics(model, own)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return batch["real"].sum(), *(self._per_sample("sample_metrics", each, size) for each in outputs)

    def _per_sample(self, method: str, values: Any, size: int) -> Tensor:
        """A mean over the batch would count the padding of the last evaluation batch, and mis-scale the gradient."""
        has_own_metric = method == "sample_metrics" and type(self).build_metric is not Benchmark.build_metric
        if isinstance(values, Tensor) and (values.shape[:1] if has_own_metric else values.shape) == (size,):
            return values
        found = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        advice = ' Pass reduction="none" to a loss function, and average any other dimensions.'
        raise InputError(
            f"{self._name}: `{method}` must return one value for each of {size} samples, not {found}.{advice}"
        )

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, WholeModel)
        return [model.model] if self.settings.sharding == "none" else model.blocks

    def traits(self) -> dict[str, Any]:
        return {"model": _Definition(type(self).__qualname__)}

    def trained_shapes(self) -> Shapes:
        return self._shapes

    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Save what `load_state_dict` takes. A tied weight is saved under each of its names."""
        held = {name: tensor.cpu() for name, tensor in tensors}
        state = {name: held[first].reshape(shape) for name, (first, shape) in self._saved_as.items()}
        save_weights(folder, state, {"benchmark": self.settings.family})

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, WholeModel)
        self.write_weights([*model.model.named_parameters(), *model.model.named_buffers()], folder)

    @cached_property
    def _name(self) -> str:
        return f"the benchmark {self.settings.family}"


def _saved_names(model: nn.Module) -> dict[str, tuple[str, torch.Size]]:
    """Map each name of the state dict to the first name of its tensor, and to its shape."""
    first = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    state = model.state_dict(keep_vars=True)
    return {name: (first[id(tensor)], tensor.shape) for name, tensor in state.items() if id(tensor) in first}
