"""We load the same weights and the same model from a folder as transformers does."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mlperf_train.benchmarks.bert import weights as bert
from mlperf_train.benchmarks.bridgetower import weights as bridgetower
from mlperf_train.benchmarks.llm.checkpoint import find_llama, save_llama
from mlperf_train.benchmarks.llm.slices import model_slices
from mlperf_train.benchmarks.llm.weights import LlamaSpec
from mlperf_train.errors import InputError
from mlperf_train.weights.slices import trained_tensors
from tests.support.assets import POSITIONS, VOCABULARY, stock_bert, stock_llama
from tests.support.helpers import TENSORFLOW, load_llama, relative_error

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 123456789\n"
TOKENS = torch.arange(3, 3 + POSITIONS)[None]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
BIAS, DECODER_BIAS = "cls.predictions.bias", "cls.predictions.decoder.bias"
STANDARD = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LENGTH = "original_max_position_embeddings"


def other_values(stock, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: each + 0.05 * torch.randn(each.shape, generator=generator) for name, each in stock.state_dict().items()
    }


def store(path, tensors):
    """Save `tensors`. If `path` is an index file, save them as two shards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.endswith(".index.json"):
        stem, suffix = path.name.split(".")[:2]
        places = {name: f"{stem}-0000{at % 2 + 1}-of-00002.{suffix}" for at, name in enumerate(tensors)}
        for shard in set(places.values()):
            store(path.parent / shard, {name: tensors[name] for name in places if places[name] == shard})
        path.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    elif path.suffix == ".safetensors":
        save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
    else:
        torch.save(tensors, path)


def configure(folder, stock, **changes):
    (folder / "config.json").write_text(json.dumps(stock.config.to_diff_dict() | changes))


def write_model(folder, stock, tensors=None, **changes):
    store(folder / "model.safetensors", tensors or stock.state_dict())
    configure(folder, stock, **changes)


def our_llama(model):
    checkpoint, shape = find_llama(str(model), "")
    spec = LlamaSpec(shape, 0, False, checkpoint)
    llama = load_llama(spec)
    return llama


def their_model(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert set(report["missing_keys"]) <= {BIAS}  # An untied BERT never reads this bias.
    return model


def assert_llama_as_in_transformers(folder):
    ours, theirs = our_llama(folder), their_model(transformers.LlamaForCausalLM, folder)
    logits = ours.hidden_states(TOKENS) @ (ours.head or ours.embedding).weight.T
    assert relative_error(logits, theirs(TOKENS).logits[0]) < 1e-5
    assert ours.shape.tied_head == (theirs.lm_head.weight is theirs.model.embed_tokens.weight)
    return ours


def our_bert(model):
    checkpoint, shape = bert.find_weights(str(model))
    ours = bert.skeleton(shape).to_empty(device="cpu").eval()
    checkpoint.load(bert.destinations(ours, checkpoint))
    return ours, shape


def assert_bert_as_in_transformers(folder):
    (ours, shape), theirs = our_bert(folder), their_model(transformers.BertForPreTraining, folder)
    places, boundaries = torch.arange(POSITIONS), torch.tensor([0, POSITIONS], dtype=torch.int32)
    batch = {"tokens": TOKENS[0], "positions": places, "segments": places * 0, "boundaries": boundaries}
    logits = ours(batch | {"masked": places, "firsts": places[:1]})[0]
    assert relative_error(logits, theirs(TOKENS).prediction_logits[0]) < 1e-5
    assert shape.tied_decoder == (theirs.get_parameter(DECODER) is theirs.get_parameter(WORDS))
    return ours, shape


def add_other_files(folder, stock):
    """Add the other files that a model's folder may hold."""
    copies = ["model.fp16.safetensors", "consolidated.safetensors", "model-00001-of-00003.safetensors", "a.pt"]
    copies += ["adapter_model.safetensors", "original/consolidated.00.pth", "checkpoint-9/model.safetensors"]
    for name in copies:
        store(folder / name, other_values(stock, 99))
    add_trainer_state(folder)
    shutil.copytree(TENSORFLOW / "checkpoint", folder, dirs_exist_ok=True)


def add_trainer_state(folder):
    for name in ("optimizer.pt", "scheduler.pt", "scaler.pt", "training_args.bin", "rng_state_0.pth"):
        torch.save({"step": 3}, folder / name)


@pytest.mark.parametrize("first", range(4))
def test_files_take_precedence_in_transformers_order(tmp_path, first):
    stock = stock_llama()
    for seed, name in enumerate(STANDARD[first:]):
        store(tmp_path / name, other_values(stock, seed))
    add_other_files(tmp_path, stock)
    configure(tmp_path, stock)
    assert_llama_as_in_transformers(tmp_path)


def test_bert_and_bridgetower_among_other_files(tiny, tmp_path):
    store(tmp_path / "bert/pytorch_model.bin", (stock := stock_bert()).state_dict())
    configure(tmp_path / "bert", stock)
    add_other_files(tmp_path / "bert", stock)
    assert_bert_as_in_transformers(tmp_path / "bert")

    add_other_files(folder := shutil.copytree(tiny["bridgetower"]["MODEL"], tmp_path / "tower"), stock)
    checkpoint, shape = bridgetower.find_weights(str(folder))
    bridgetower.load(ours := bridgetower.skeleton(shape).to_empty(device="cpu"), checkpoint)
    theirs = their_model(transformers.BridgeTowerForContrastiveLearning, folder)
    for name, tensor in bridgetower.hugging_face_names(ours.state_dict()).items():
        assert torch.equal(tensor, theirs.get_parameter(name)), name


@pytest.mark.parametrize("name", ["best.safetensors", "best.safetensors.index.json", "inner/model.safetensors"])
def test_the_config_may_name_the_weights(tmp_path, name):
    write_model(tmp_path, stock := stock_llama(), transformers_weights=name)
    with pytest.raises(InputError, match=f"{name} as its transformers_weights"):
        our_llama(tmp_path)
    store(tmp_path / name, other_values(stock, 1))
    assert_llama_as_in_transformers(tmp_path)


def test_a_tensor_that_two_shards_hold(tmp_path):
    store(tmp_path / STANDARD[1], (stock := stock_llama()).state_dict())
    store(tmp_path / "model-00002-of-00002.safetensors", other_values(stock, 1))
    configure(tmp_path, stock)
    assert_llama_as_in_transformers(tmp_path)


def test_weights_under_another_name_are_taken_only_if_there_are_no_others(tmp_path):
    store(tmp_path / "final.bin", (stock := stock_llama()).state_dict())
    configure(tmp_path, stock)
    add_trainer_state(tmp_path)
    assert torch.equal(our_llama(tmp_path).head.weight, stock.lm_head.weight)
    store(tmp_path / "early.safetensors", other_values(stock, 1))
    with pytest.raises(InputError, match=r"both early\.safetensors and final\.bin"):
        our_llama(tmp_path)


def test_a_trainers_output_folder_names_its_checkpoints(tmp_path):
    for step in (100, 200):
        write_model(tmp_path / f"checkpoint-{step}", stock_llama())
    add_trainer_state(tmp_path)
    with pytest.raises(InputError, match="checkpoint-100, checkpoint-200"):
        our_llama(tmp_path)


def test_an_adapter_is_never_silently_dropped(tmp_path):
    store(tmp_path / STANDARD[1], (stock := stock_llama()).state_dict())
    configure(tmp_path, stock)
    adapted = peft.get_peft_model(stock_llama(), peft.LoraConfig(init_lora_weights=False))
    for folder in (tmp_path, tmp_path / "alone"):
        adapted.save_pretrained(folder)
        with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
            our_llama(folder)
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert relative_error(theirs(TOKENS).logits, stock(TOKENS).logits) > 1e-3
    assert torch.equal(our_llama(tmp_path / STANDARD[1]).head.weight, stock.lm_head.weight)


def with_pair(tensors, name, twin, stored):
    if stored == "equal":
        return tensors | {twin: tensors[name]}
    lost = {"different": None, "first": twin, "second": name}[stored]
    return {key: each for key, each in tensors.items() if key != lost}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("stored", ["equal", "different", "first", "second"])
def test_llamas_head_with_every_flag(tmp_path, tied, stored):
    stock = stock_llama()
    write_model(tmp_path, stock, with_pair(stock.state_dict(), EMBEDDING, HEAD, stored), tie_word_embeddings=tied)
    if not tied and stored in ("first", "second"):
        with pytest.raises(InputError, match=f"has no tensor {HEAD if stored == 'first' else EMBEDDING}"):
            our_llama(tmp_path)
        return
    ours = assert_llama_as_in_transformers(tmp_path)
    save_llama(trained_tensors(model_slices(ours)), ours.shape, tmp_path / "saved")
    assert assert_llama_as_in_transformers(tmp_path / "saved").shape == ours.shape


def test_a_tied_llama_that_was_saved_without_its_head(tmp_path):
    stock_llama(tie_word_embeddings=True).model.save_pretrained(tmp_path)
    assert_llama_as_in_transformers(tmp_path)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("weight", ["equal", "different", "first", "second"])
@pytest.mark.parametrize("bias", ["equal", "different", "first", "second"])
def test_berts_decoder_with_every_flag(tmp_path, tied, weight, bias):
    stock = stock_bert(num_hidden_layers=1)
    tensors = with_pair(with_pair(other_values(stock, 0), WORDS, DECODER, weight), BIAS, DECODER_BIAS, bias)
    write_model(tmp_path, stock, tensors, tie_word_embeddings=tied)
    if not tied and not {WORDS, DECODER, DECODER_BIAS} <= tensors.keys():
        with pytest.raises(InputError, match="has no tensor"):
            our_bert(tmp_path)
        return
    ours, shape = assert_bert_as_in_transformers(tmp_path)
    bert.save(ours, shape, tmp_path / "saved")
    assert assert_bert_as_in_transformers(tmp_path / "saved")[1] == shape


def test_a_bert_with_its_own_decoder_trains_it(tiny, train, tmp_path):
    (stock := stock_bert(tie_word_embeddings=False)).save_pretrained(tmp_path / "start")
    train("bert", tiny["bert"] | {"MODEL": tmp_path / "start", "SAVE_DIR": tmp_path / "end"})
    trained = their_model(transformers.BertForPreTraining, tmp_path / "end")
    assert 0 < relative_error(trained.get_parameter(DECODER), stock.get_parameter(DECODER)) < 0.5


@pytest.mark.parametrize("changes", [{"layer_norm_eps": 0.01}, {"vocab_size": 30528}, {"hidden_act": "gelu_new"}])
def test_bert_follows_its_config(tmp_path, changes):
    stock_bert(**changes).save_pretrained(tmp_path)
    ours, shape = assert_bert_as_in_transformers(tmp_path)
    bert.save(ours, shape, tmp_path / "saved")
    assert our_bert(tmp_path / "saved")[1] == shape and shape.vocabulary == changes.get("vocab_size", VOCABULARY)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 50.0},
        {"rope_theta": 50.0, "rope_parameters": None},
        {"rope_scaling": LLAMA3 | {LENGTH: 16}, "rope_theta": 50.0},
        {"rope_parameters": LLAMA3 | {LENGTH: 64, "rope_theta": 50.0}, LENGTH: 16},
        {"rope_parameters": LLAMA3, "max_position_embeddings": 32},
        {"hidden_act": "swish", "rms_norm_eps": 0.01, "pretraining_tp": 2, "sliding_window": 4},
    ],
)
def test_llama_follows_its_config(tmp_path, changes):
    write_model(tmp_path, stock_llama(), **changes)
    assert_llama_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama_lora", "attention_bias", True),
        ("llama_lora", "mlp_bias", True),
        ("llama_lora", "attention_dropout", 0.1),
        ("llama_lora", "is_causal", False),
        ("llama_lora", "partial_rotary_factor", 0.5),
        ("llama_lora", "tie_word_embeddings", "false"),
        ("llama_lora", "num_key_value_heads", 3),
        ("llama_lora", "quantization_config", {"quant_method": "fbgemm_fp8"}),
        ("bert", "is_decoder", True),
        ("bert", "position_embedding_type", "alibi"),
        ("bert", "hidden_act", "gelu_10"),
        ("bert", "model_type", "roberta"),
        ("bridgetower", "quantization_config", {"quant_method": "bitsandbytes"}),
    ],
)
def test_an_unsupported_config_field_is_named(tiny, train, tmp_path, family, key, value):
    path = shutil.copytree(tiny[family]["MODEL"], tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    train(family, tiny[family] | {"MODEL": path.parent}, command="prepare").assert_refused(path, key)


def test_bridgetowers_pixels_are_normalised_as_its_processor_says(tiny, tmp_path):
    folder = shutil.copytree(tiny["bridgetower"]["MODEL"], tmp_path / "model")
    transformers.BridgeTowerImageProcessor(image_mean=[0.1] * 3).save_pretrained(folder)
    images = transformers.BridgeTowerImageProcessor(image_mean=[0.2, 0.3, 0.4], image_std=[0.5] * 3)
    transformers.BridgeTowerProcessor(images, transformers.RobertaTokenizer.from_pretrained(folder)).save_pretrained(
        folder
    )
    theirs, shape = (
        transformers.BridgeTowerImageProcessor.from_pretrained(folder),
        bridgetower.find_weights(str(folder))[1],
    )
    assert shape.pixel_means == tuple(theirs.image_mean) == (0.2, 0.3, 0.4) and shape.pixel_deviations == (0.5,) * 3


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama_lora", "config.json"),
        ("llama_lora", "model.safetensors.index.json"),
        ("llama_lora", "model-00002-*"),
        ("bridgetower", "model.safetensors"),
        ("bridgetower", "merges.txt"),
        ("bert", "*.index"),
        ("bert", "*.data-*"),
        ("bert", "pytorch_model.bin"),
    ],
)
def test_a_git_lfs_pointer_is_identified(tiny, train, tmp_path, family, name):
    source = TENSORFLOW / "checkpoint" if family == "bert" else tiny[family]["MODEL"]
    folder = shutil.copytree(source, tmp_path / "model")
    (path := next(folder.glob(name), folder / name)).write_text(POINTER)
    train(family, tiny[family] | {"MODEL": folder}, command="prepare").assert_refused(path, "Git LFS", "git lfs pull")
