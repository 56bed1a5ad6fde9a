"""A transformers model with tied and unused weights, on batches whose length varies."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForPreTraining

from mlperf_train.api import Benchmark, Facts, Settings


class WordSettings(Settings):
    facts = Facts("words", metric="loss", higher_is_better=False, target=0.0)
    batchsize: int = 8
    max_steps: int | None = 3
    eval_steps: int | None = 1
    warmup_steps: int = 2


class Words(Benchmark):
    def datasets(self):
        rows = [{"input_ids": [1 + (row * word) % 19 for word in range(3 + row % 9)]} for row in range(31)]
        return rows[:20], rows[20:]

    def stack(self, samples):
        tokens = pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}

    def model(self):
        torch.manual_seed(1)
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
        config = BertConfig(vocab_size=20, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        return BertForPreTraining(config).bfloat16().eval()  # As `from_pretrained` may return it.

    def sample_metrics(self, model, batch):
        logits = model(**batch).prediction_logits  # The pooler and the second head get no gradient.
        losses = F.cross_entropy(logits.transpose(1, 2).float(), batch["input_ids"], ignore_index=0, reduction="none")
        return losses.sum(1), batch["attention_mask"].sum(1)

    def sample_losses(self, model, batch):
        assert model.training
        return torch.div(*self.sample_metrics(model, batch))


SETTINGS, BENCHMARK = WordSettings, Words
