"""Time to train for ResNet, BERT and Llama LoRA. The commands and `mlperf_train.score` are the public interface."""

__version__ = "0.1.0"
