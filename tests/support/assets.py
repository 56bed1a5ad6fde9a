"""Small data and checkpoints in the official formats. The checkpoints are written by transformers."""

import io
import json
import struct

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from mlperf_train.benchmarks.stable_diffusion import mini as diffusion_mini
from tests.support.clicks import write_tiny_clicks
from tests.support.coco import TINY_RETINANET, write_coco
from tests.support.graphs import write_tiny_graph

VOCABULARY, POSITIONS, ROW_LENGTH = 99, 32, 24
LLAMA31_ROPE = {"rope_type": "llama3", "rope_theta": 500_000.0, "original_max_position_embeddings": 8192}
LLAMA31_ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def write_images(root, counts, classes=("cat", "dog", "eel")):
    """Write noisy images with one colour per class. `counts` maps each subfolder to its images per class."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 180, (20 + index % 5, 24, 3), np.uint8)
                pixels[..., label % 3] += 70
                Image.fromarray(pixels).save(root / split / name / f"{index:03}.png")
    return root


def _randomised(model):
    """Randomise all parameters, since stock biases of 0 and norms of 1 would hide a mix-up between them."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(name.lower().endswith("norm.weight")), 0.15)
    return model.eval()


def stock_bert(**changes):
    from transformers import BertConfig, BertForPreTraining

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "hidden_act": "gelu_pytorch_tanh"}
    return _randomised(BertForPreTraining(BertConfig(**sizes | changes)))


def stock_bridgetower(**changes):
    from transformers import BridgeTowerConfig, BridgeTowerForContrastiveLearning

    torch.manual_seed(0)
    text = {"vocab_size": 300, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    text |= {"intermediate_size": 48, "max_position_embeddings": POSITIONS}
    vision = {"hidden_size": 128, "num_hidden_layers": 3, "patch_size": 4, "image_size": 12}
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2, "contrastive_hidden_size": 16}
    sizes |= {"text_config": text, "vision_config": vision, "logit_scale_init_value": 2.6592}
    model = _randomised(BridgeTowerForContrastiveLearning(BridgeTowerConfig(**sizes | changes)))
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight.data.normal_(1, 0.15)
        elif isinstance(module, torch.nn.Linear):  # These layers are wider than the other models', and would saturate.
            module.weight.data /= 2
    model.logit_scale.data.fill_(1.5)
    return model


def write_bridgetower(folder):
    """Write a checkpoint with a vocabulary in RoBERTa's two files."""
    from tokenizers.pre_tokenizers import ByteLevel

    stock_bridgetower().save_pretrained(folder)
    merges = ["Ġ c", "a t", "Ġc at", "d o", "do g"]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), *(m.replace(" ", "") for m in merges)]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate([*tokens, "<mask>"])}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), encoding="utf-8")


def cartoon_rows(count, seed):
    """Return rows with the columns of the New Yorker Caption Contest. Every third image is grey."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        image, file = Image.fromarray(rng.integers(0, 256, (20 + index % 7, 24, 3), np.uint8)), io.BytesIO()
        image.convert("RGB" if index % 3 else "L").save(file, "JPEG")
        text = f"{seed}.{index} cat{' dog' * (index % 5)}"
        cells = {"image": {"bytes": file.getvalue(), "path": None}, "contest_number": index, "image_description": text}
        rows.append(cells | {"caption_choices": ["A", "B"], "label": "A"})
    return rows


def write_cartoons(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)


def padded(rows):
    """Return `bert_rows` as a padded batch for transformers."""
    tokens, segments, mask, labels = torch.zeros(4, len(rows), POSITIONS, dtype=torch.long)
    labels -= 100
    for index, row in enumerate(rows):
        length = len(row["input_ids"])
        tokens[index, :length] = torch.tensor(row["input_ids"])
        segments[index, :length] = torch.tensor(row["segment_ids"])
        mask[index, :length] = 1
        labels[index, row["masked_lm_positions"]] = torch.tensor(row["masked_lm_ids"])
    inputs = {"input_ids": tokens, "token_type_ids": segments, "attention_mask": mask, "labels": labels}
    return inputs | {"next_sentence_label": torch.tensor([row["next_sentence_labels"] for row in rows])}


def stock_llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 80, "vocab_size": VOCABULARY, "rms_norm_eps": 1e-5}
    return _randomised(LlamaForCausalLM(LlamaConfig(**sizes | changes)))


def bert_rows(count, seed):
    rng = np.random.default_rng(seed)
    rows = []
    for length in rng.integers(8, POSITIONS + 1, count):
        masked = np.sort(rng.choice(np.arange(1, length), rng.integers(1, 6), replace=False))
        most = round(0.15 * length)  # As in the official data.
        rows.append(
            {
                "input_ids": rng.integers(1, VOCABULARY, length),
                "segment_ids": (np.arange(length) > length // 2).astype(int),
                "masked_lm_positions": masked[:most],
                "masked_lm_ids": rng.integers(1, 4, len(masked))[:most],
                "next_sentence_labels": rng.integers(2),
            }
        )
    return rows


def write_hdf5(path, rows, fixed=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    kinds = {"input_ids": "i2", "segment_ids": "i1", "masked_lm_positions": "i2", "masked_lm_ids": "i2"}
    with h5py.File(path, "w") as file:
        file["next_sentence_labels"] = np.array([row["next_sentence_labels"] for row in rows], "i1")
        for name, kind in kinds.items():
            if fixed:
                width = 6 if name.startswith("masked") else POSITIONS
                padded = [np.pad(row[name], (0, width - len(row[name]))) for row in rows]
                file.create_dataset(name, data=np.array(padded, kind), compression="gzip")
            else:
                column = file.create_dataset(name, (len(rows),), h5py.vlen_dtype(np.dtype(kind)))
                for index, row in enumerate(rows):
                    column[index] = row[name]
        if fixed:
            file["input_mask"] = np.array([np.arange(POSITIONS) < len(row["input_ids"]) for row in rows], "i1")
    return path


def write_packed_hdf5(path, rows, vendor="nvidia"):
    """Write packed HDF5 in NVIDIA's or Intel's format. Each of `rows` is a list of `bert_rows`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {}
    for row in rows:
        lengths = [len(sample["input_ids"]) for sample in row]
        offsets = np.cumsum([0, *lengths])[:-1]
        names = ("input_ids", "segment_ids", "masked_lm_ids", "next_sentence_labels")
        fields = {name: [value for sample in row for value in np.ravel(sample[name])] for name in names}
        masked = [sample["masked_lm_positions"] + offset for sample, offset in zip(row, offsets, strict=True)]
        fields["masked_lm_positions"] = [position for positions in masked for position in positions]
        if vendor == "nvidia":
            fields |= {"packed_input_len": lengths, "packed_masked_lm_len": list(map(len, masked))}
        else:
            fields |= {"input_mask": [number for number, n in enumerate(lengths, 1) for _ in range(n)]}
            fields |= {"positions": [position for length in lengths for position in range(length)]}
            fields |= {"next_sentence_positions": offsets, "next_sentence_weights": [1] * len(row)}
        for name, values in fields.items():
            columns.setdefault(name, []).append(np.array(values, int))
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            is_int8 = name in ("segment_ids", "next_sentence_labels")
            if vendor == "nvidia":
                column = file.create_dataset(name, (len(rows),), h5py.vlen_dtype(np.dtype("i1" if is_int8 else "i2")))
                for index, value in enumerate(values):
                    column[index] = value
            else:
                width = 9 if name.startswith("masked") else 3 if name.startswith("next") else POSITIONS
                padded = [np.pad(value, (0, width - len(value))) for value in values]
                file.create_dataset(name, data=np.array(padded, "i1" if is_int8 else "i4"), compression="gzip")
    return path


def llama_rows(count, seed, hide_prompts=False, length=ROW_LENGTH):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, 20, (count, length))
    prompts = rng.integers(1, length - 1, (count, 1)) * hide_prompts
    return {"input_ids": tokens, "labels": np.where(np.arange(length) < prompts, -100, tokens)}


def row_losses(stock, rows):
    pairs = zip(torch.tensor(rows["input_ids"]), torch.tensor(rows["labels"]), strict=True)
    return torch.stack([stock(input_ids=tokens[None], labels=labels[None]).loss for tokens, labels in pairs])


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({name: list(rows) for name, rows in columns.items()}), path, row_group_size=5)
    return path


def write_index(path, lengths, kind="<u2"):
    """Write Megatron's .idx independently of the package's own writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count, width = len(lengths), np.dtype(kind).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[kind], count, count + 1)
    tables = (np.array(lengths, "<i4"), np.cumsum([0, *lengths[:-1]], dtype="<i8") * width, np.arange(count + 1))
    path.write_bytes(header + b"".join(table.tobytes() for table in tables))
    return path


def write_documents(index, documents, kind="<u2"):
    write_index(index, [len(document) for document in documents], kind)
    index.with_suffix(".bin").write_bytes(np.concatenate(documents).astype(kind).tobytes())
    return index


def random_documents(count, seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 20, length) for length in rng.integers(1, 40, count)]


def write_tiny_benchmarks(root):
    """Write inputs and return settings for a short run of each benchmark. Odd evaluation sizes force padding."""
    write_images(root / "images", {"train": 11, "val": 5})
    for shard, count in enumerate((40, 35)):
        write_hdf5(root / f"wikipedia/train/part_{shard}.hdf5", bert_rows(count, shard))
    write_hdf5(root / "wikipedia/eval/part_eval.hdf5", bert_rows(11, 2))
    write_parquet(root / "reports/train-00000-of-00001.parquet", llama_rows(13, 0))
    write_parquet(root / "reports/validation-00000-of-00001.parquet", llama_rows(7, 1, hide_prompts=True))
    write_documents(root / "c4/train.idx", random_documents(40, 0))
    write_documents(root / "c4/validation.idx", random_documents(20, 1))
    stock_bert().save_pretrained(root / "bert")
    stock_llama().save_pretrained(root / "llama", max_shard_size="60KB")
    write_bridgetower(root / "bridgetower")
    write_cartoons(root / "cartoons/matching/train-00000-of-00001.parquet", cartoon_rows(13, 0))
    write_cartoons(root / "cartoons/matching/validation-00000-of-00001.parquet", cartoon_rows(7, 1))
    shared = {"DEVICE": "cpu", "SEED": 7, "NUM_WORKERS": 0}
    resnet = {"RESNET_DEPTH": 14, "RESNET_WIDTH": 2, "IMAGE_SIZE": 16, "NUMEPOCHS": 2, "WARMUP_EPOCHS": 0, "LR": 0.01}
    resnet |= {"DATADIR": root / "images", "BATCHSIZE": 16, "EVAL_OFFSET": 0, "EVAL_PERIOD": 1, "TARGET": 1}
    bert = {"DATADIR": root / "wikipedia", "MODEL": root / "bert", "BATCHSIZE": 8, "TARGET": 1, "LR": 0.1}
    bert |= {"MAX_STEPS": 4, "EVAL_ITER_SAMPLES": 16}
    llama = {"DATADIR": root / "reports", "MODEL": root / "llama", "MINIBS": 4, "MBS": 2, "TARGET": 0.01, "LR": 0.01}
    llama |= {"MAX_STEPS": 4, "VAL_CHECK_INTERVAL": 8, "SKIP_EVALS": 0}
    scratch = {"OVERWRITTEN_NUM_LAYERS": 4, "HIDDEN_SIZE": 64, "NUM_HEADS": 8, "NUM_KV_HEADS": 4, "FFN_SIZE": 80}
    scratch |= {"VOCAB_SIZE": 96, "SEQ_LENGTH": ROW_LENGTH, "DATADIR": root / "c4", "VAL_SAMPLES": 7, "TARGET": 0.01}
    scratch |= {"MINIBS": 4, "MBS": 2, "LR": 0.01, "WARMUP_STEPS": 1, "MAX_STEPS": 4, "VAL_CHECK_INTERVAL": 2}
    tower = {"DATADIR": root / "cartoons", "MODEL": root / "bridgetower", "BATCHSIZE": 8, "MAX_SEQ_LENGTH": 12}
    tower |= {"NUMEPOCHS": 2, "EVAL_PERIOD": 1, "LR": 0.001}
    families = {"resnet": resnet, "bert": bert, "llama_lora": llama, "llama31": scratch, "bridgetower": tower}
    families["retinanet"] = TINY_RETINANET | {"DATADIR": write_coco(root / "coco")}
    families["dlrm"] = write_tiny_clicks(root / "clicks")
    families["rgat"] = write_tiny_graph(root / "igbh")
    diffusion_mini.write_data(root / "latents", (13, 9, 11), diffusion_mini.CAPTIONS[::12])
    latents = {"DATADIR": root / "latents", "MINI": 1, "BATCHSIZE": 8, "LR": 0.001, "WARMUP_STEPS": 0, "TARGET": 0.01}
    families["stable_diffusion"] = latents | {"MAX_STEPS": 4, "CHECKPOINT_STEPS": 2, "SAMPLING_STEPS": 2}
    return {family: shared | settings for family, settings in families.items()}
