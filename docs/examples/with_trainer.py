"""Time one run of transformers' Trainer: python with_trainer.py [LOGDIR [SEED]], or the same under torchrun."""

import sys
import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from mlperf_train.api import log_trainer


def examples(count, seed):
    """An example is positive if it starts with a high token."""
    rows = torch.randint(16, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": int(row[0] >= 8)} for row in rows]


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def main(logdir="logs/trainer", seed="0"):
    set_seed(int(seed))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Trainer(
            BertForSequenceClassification(BertConfig(vocab_size=16, **sizes)),
            TrainingArguments(
                scratch,
                learning_rate=3e-3,
                per_device_train_batch_size=16,
                eval_strategy="steps",
                eval_steps=10,
                save_strategy="no",
                seed=int(seed),
                use_cpu=not torch.accelerator.is_available(),
            ),
            train_dataset=examples(2000, seed=1),
            eval_dataset=examples(64, seed=2),
            compute_metrics=accuracy,
        )
        log_trainer(trainer, logdir, name="my_bert", metric="accuracy", target=0.95, higher_is_better=True, runs=3)
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
