"""The peak speed of a device's matrix units."""

from mlperf_train.host.accelerators import peak_tflops

__all__ = ["peak_tflops"]
