"""Small texts, and a real tokenizer for them that is built like Llama 2's."""

import gzip
import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from tests.support.assets import VOCABULARY

WORDS = ["the", "report", "finds", "that", "costs", "rose", "while", "agencies", "said", "little", "café", "of", "it"]


def sentences(count, seed, least=6, most=30):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(least, most))) + "." for _ in range(count)]


def write_tokenizer(folder, size=VOCABULARY):
    """Return the same tokenizer as transformers loads it. Its file asks for truncation, as saved ones often do."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(
        [*sentences(50, 0), "### Summarize the following text:\n Summary 0123456789"], trainer
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(5)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="</s>")


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(f"{json.dumps(record)}\n" for record in records).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path
