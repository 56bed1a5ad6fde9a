"""Present a user's `OwnBenchmark` to the engine, and check what its methods return."""

import inspect
import io
import math
import multiprocessing
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.datasets import SPLITS, DatasetShard, checked_pair, fetch, named_fields, own_randomness, seed_all
from mlperf_train.data.loader import Batch, Collate, Loader
from mlperf_train.data.order import Request
from mlperf_train.data.split import Sample, Split
from mlperf_train.errors import InputError, users_code
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.interface.metric import Metric
from mlperf_train.interface.own_benchmark import OwnBenchmark
from mlperf_train.interface.own_optimizer import fit_to_engine
from mlperf_train.interface.splittable import Splittable, Stage
from mlperf_train.interface.whole_model import WholeModel, checked_model
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import AdamWOptions
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.weights.checkpoint import Shapes
from mlperf_train.weights.extra_state import extra_states
from mlperf_train.weights.save import save_weights

_OWN = "own "  # This prefix keeps a batch's fields apart from the engine's.
_WORKERS = 8
_HANDOVER_SECONDS = 0.004  # About this much of a rank's time goes into receiving a step from a loader worker.
_TIMED_BATCHES, _TIMED_SAMPLES = 3, 32


@dataclass(frozen=True)
class DatasetInputs(Inputs):
    """It holds no data set, since one may be large or have open files. Each rank builds its own from `found_with`."""

    found_with: DatasetSettings


@dataclass(frozen=True)
class _Definition:
    defined_by: str


def _call(own: OwnBenchmark, method: str, *arguments: Any) -> Any:
    """Look in the class, since an attribute such as `self.model` may hide the method."""
    return inspect.getattr_static(type(own), method).__get__(own, type(own))(*arguments)


@lru_cache(1)
def _opened(settings: DatasetSettings) -> tuple[OwnBenchmark, dict[str, Any]]:
    multiprocessing.set_start_method("fork", force=True)  # Otherwise each worker would build the data sets again.
    with users_code(settings.family), own_randomness(), redirect_stdout(sys.stderr):
        seed_all(0)  # A random split must be the same on every rank and in every run.
        own = settings.defined_by(settings)
        own.settings = settings
        return own, checked_pair(_call(own, "datasets"))


class DatasetBenchmark(Splittable[DatasetSettings, DatasetInputs]):
    uses_every_weight = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.inputs, self.batching.replicas)

    @cached_property
    def _own(self) -> OwnBenchmark:
        own = copy(_opened(self.inputs.found_with)[0])
        own.settings, vars(own)["last_step"] = self.settings, self.last_step
        return own

    def overrides(self, method: str) -> bool:
        return getattr(self.settings.defined_by, method) is not getattr(OwnBenchmark, method)

    # Data

    @staticmethod
    def find_inputs(settings: DatasetSettings, datadir: Path | None) -> DatasetInputs:
        datasets, source = _opened(settings)[1], Path(inspect.getfile(settings.defined_by))
        train, evaluation = (DatasetShard(source, len(datasets[name]), name).as_split() for name in SPLITS)
        return DatasetInputs(train, evaluation, None, settings)

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        _opened(self.inputs.found_with)  # Build the data sets before the clock starts, and before the workers fork.

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        [block] = samples
        dataset, indices = _opened(self.inputs.found_with)[1][block["split"]], block["indices"]
        with users_code(self.settings.family), own_randomness():
            fields = named_fields(_call(self._own, "stack", fetch(dataset, indices, seeds or indices)))
        return {f"{_OWN}{name}": tensor for name, tensor in fields.items()}

    @cached_property
    def useful_workers(self) -> int:  # type: ignore[override]
        """The rank reads for itself if that takes less time than receiving the batches would."""
        if self.settings.num_workers is not None:
            return self.settings.num_workers
        samples = min(self.batching.micro, _TIMED_SAMPLES)
        indices = np.random.default_rng(0).integers(len(self.inputs.train), size=_TIMED_BATCHES * samples)

        def timed(read: list[Sample], seeds: Sequence[int] | None) -> Batch:
            seconds = math.inf
            for part in np.split(indices, _TIMED_BATCHES):
                began = time.perf_counter()
                self.collate([read[0] | {"indices": part.tolist()}], None)
                seconds = min(seconds, time.perf_counter() - began)
            return {"seconds": torch.tensor([seconds])}

        seconds = self._read_early(self.inputs.train, indices, timed, workers=1)["seconds"].item()
        return _WORKERS if seconds / samples * self.batching.per_replica > _HANDOVER_SECONDS else 0

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        return next(self.warm_up_batches(size, generator))

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        """Yield real samples, since only the benchmark knows which values are valid. The warm-up is undone."""
        split = self.inputs.train if training else self.inputs.evaluation
        indices = torch.randint(len(split), (size,), generator=generator).numpy()
        yield self._read_early(split, indices, self.collate, min(1, self.useful_workers))

    def _read_early(self, split: Split, indices: np.ndarray, collate: Collate, workers: int) -> Batch:
        """If the rank read these itself, later workers would share any file that the data set opens on first use."""
        _opened(self.inputs.found_with)
        with Loader(split, collate, workers, pin_memory=False) as loader:
            [[batch]] = loader.load([[Request(indices, len(indices), None)]])
        return {name: tensor for name, tensor in batch.items() if name != "real"}

    # Training

    @property
    def clip_norm(self) -> float | None:  # type: ignore[override]
        return self._own.clip_norm

    @property
    def one_shape(self) -> bool:  # type: ignore[override]
        return not self.overrides("stack")

    @property
    def adamw(self) -> AdamWOptions:
        return AdamWOptions(self.settings.wd)

    def stages(self, mesh: Mesh, backend: Backend) -> list[Stage]:
        return [self.whole_model(backend)]

    def whole_model(self, backend: Backend | None = None) -> WholeModel:
        """Without a back end, the model stays on the CPU and computes in fp32."""
        with users_code(self.settings.family), own_randomness(), redirect_stdout(sys.stderr):
            seed_all(int(torch.randint(2**62, ())))  # The engine seeds only torch's generator.
            model = checked_model(_call(self._own, "model"), self.settings.sharding)
        self._model = weakref.ref(model)
        self._shapes = {name: tuple(p.shape) or (1,) for name, p in model.named_parameters() if p.requires_grad}
        self._saved_as = _saved_names(model)
        return WholeModel(model, self._forward, backend, keeps_frozen=self.settings.sharding != "none")

    def _forward(self, model: nn.Module, batch: Batch, training: bool) -> tuple[Tensor, ...]:
        size = len(batch["real"])
        own = {name.removeprefix(_OWN): tensor for name, tensor in batch.items() if name.startswith(_OWN)}
        if training:
            losses = _call(self._own, "sample_losses", model, own)
            return (self._per_sample("sample_losses", losses, size).float().sum(),)
        outputs = _call(self._own, "sample_metrics", model, own)
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        return batch["real"].sum(), *(self._per_sample("sample_metrics", each, size) for each in outputs)

    def _per_sample(self, method: str, values: Any, size: int) -> Tensor:
        """A mean over the batch would count the padding of the last evaluation batch, and mis-scale the gradient."""
        any_shape = method == "sample_metrics" and self.overrides("build_metric")
        if isinstance(values, Tensor) and (values.shape[:1] if any_shape else values.shape) == (size,):
            return values
        found = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(
            f"the benchmark {self.settings.family}: `{method}` must return one value for each of {size} samples, not "
            f'{found}. Pass reduction="none" to a loss function, and average any other dimensions.'
        )

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, WholeModel)
        return [model.model] if self.settings.sharding == "none" else model.blocks

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        with users_code(self.settings.family):
            if self.settings.cuda_graphs and self.overrides("build_optimizer"):
                raise InputError("CUDA_GRAPHS=1 works only with the default optimizer. Set CUDA_GRAPHS=0.")
            model = self._model()
            assert model is not None
            return fit_to_engine(_call(self._own, "build_optimizer", model), model, self.settings)

    def learning_rate(self, step: int) -> float:
        return float(_call(self._own, "learning_rate", step))

    # Evaluation, logging and saving

    def evaluation_steps(self) -> Iterator[int]:
        every = self.settings.eval_steps
        return count(every, every) if every else map(self.steps_for, count(1))

    def build_metric(self, backend: Backend) -> Metric:
        return _call(self._own, "build_metric", backend)

    def hyperparameters(self) -> dict[str, Any]:
        own = self.adamw.log_values() if self.overrides("build_optimizer") else {}
        return {key: value for key, value in super().hyperparameters().items() if key not in own}

    def traits(self) -> dict[str, Any]:
        return {"model": _Definition(self.settings.defined_by.__qualname__)}

    def trained_shapes(self) -> Shapes:
        return self._shapes

    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Save what `load_state_dict` takes. A tied weight is saved under each of its names."""
        held = {name: tensor.cpu() for name, tensor in tensors}
        state = {name: held[first].reshape(shape) for name, (first, shape) in self._saved_as.items()}
        model = self._model()
        assert model is not None
        extra = extra_states(model)
        state |= {name: extra.pop(name) for name, each in list(extra.items()) if isinstance(each, Tensor)}
        save_weights(folder, state, {"benchmark": self.settings.family})
        if extra:  # safetensors holds only tensors. On a full disk, torch's own writer would raise no OSError.
            torch.save(extra, content := io.BytesIO())
            (folder / "extra_state.pt").write_bytes(content.getvalue())

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, WholeModel)
        self.write_weights([*model.model.named_parameters(), *model.model.named_buffers()], folder)


def _saved_names(model: nn.Module) -> dict[str, tuple[str, torch.Size]]:
    """Map each name of the state dict to the first name of its tensor, and to its shape."""
    first = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    state = model.state_dict(keep_vars=True)
    return {name: (first[id(tensor)], tensor.shape) for name, tensor in state.items() if id(tensor) in first}
