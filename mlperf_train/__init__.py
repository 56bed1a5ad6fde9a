"""Time to train for ResNet, BERT and Llama LoRA. The commands are the public interface; the modules are internal."""

__version__ = "0.1.0"
