"""The base class of benchmarks whose samples contain images."""

from abc import abstractmethod

from mlperf_train.backends.base import Backend
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.stages import DeviceDecoding, HostDecoding
from mlperf_train.data.images.views import RandomCrop
from mlperf_train.interface.benchmark import Benchmark, InputsT
from mlperf_train.settings import SettingsT


class ImageBenchmark(Benchmark[SettingsT, InputsT]):
    @property
    @abstractmethod
    def images(self) -> ImagePipeline:
        """The pipeline that `collate` calls to turn encoded images into pixels."""

    def open_device_stage(self, backend: Backend, batch_size: int, training: bool) -> DeviceStage:
        images = self.images
        if images.decoder == "host":
            crops = training and isinstance(images.training, RandomCrop) and self.settings.compile is not False
            return HostDecoding(device_can_decode=backend.name != "cpu", decodes_crops=crops)
        return DeviceDecoding(backend.open_decoder(images.training if training else images.evaluation, batch_size))
