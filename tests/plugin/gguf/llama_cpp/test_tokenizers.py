"""A tokenizer that is rebuilt from a GGUF file gives the original's ids."""

from pathlib import Path

import mistral_common
import pytest
import sentencepiece
import transformers
from gguf.vocab import MistralVocab
from vllm import EngineArgs
from vllm.tokenizers import get_tokenizer

from benchmarks import divergence, llama_cpp
from benchmarks.engines import MODELS, download
from tests.support.llama_cpp.files import SOURCE
from vllm_piton.plugin.gguf.stand_in import open_gguf_models
from vllm_piton.plugin.gguf.tokenizer import build_tokenizer
from vllm_piton.quant.gguf.model import GgufModel

pytestmark = pytest.mark.llama_cpp
TEXTS = (
    "def f(x_1, *a):\n\tif x_1 <= 10245:\r\n        return {'k': a[-1]}  # isn't\n\n\n",
    "Größe, naïve, 2026-12-31, 3.14159 and   spaces ",
    "Привет, мир! مرحبا بالعالم 你好世界。こんにちは 한국어 नमस्ते ไทย 🦙👩‍👩‍👧",
)


def rebuilt(file):
    arguments = EngineArgs(str(file))
    open_gguf_models(arguments)
    return get_tokenizer(arguments.model)


@pytest.mark.parametrize("size", ["135M", "granite"])
def test_a_real_models_ids_special_tokens_and_chat_template(size, tmp_path):
    file, original = (
        tmp_path / "vocabulary.gguf",
        transformers.AutoTokenizer.from_pretrained(MODELS[size]),
    )
    converter = SOURCE / "convert_hf_to_gguf.py"
    llama_cpp.run("python", converter, download(MODELS[size]), "--vocab-only", f"--outfile={file}")
    arguments = EngineArgs(MODELS[size], tokenizer=str(file))
    open_gguf_models(arguments)
    ours = get_tokenizer(arguments.tokenizer)
    for text in (*TEXTS, "a 12".join(original.get_added_vocab())):
        assert ours.encode(text) == (ids := original.encode(text))
        assert ours.decode(ids) == original.decode(ids)
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids, True)
    chat = [{"role": "user", "content": TEXTS[0]}]
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_sentencepiece(converted, name):
    file, _, checkpoint = converted(name)
    original = sentencepiece.SentencePieceProcessor(str(checkpoint / "tokenizer.model"))
    ours = rebuilt(file)
    for text in TEXTS:
        assert ours.encode(text) == (ids := original.encode(text, add_bos=True))
        assert ours.decode(ids, skip_special_tokens=True) == text
    assert ours.encode("</s>", add_special_tokens=False) == [original.eos_id()]


def test_the_models_type_does_not_replace_its_tokenizer(converted):
    """transformers has a class for Qwen2, which would cut text in Qwen's way."""
    file, _, checkpoint = converted("qwen2")
    original = transformers.TokenizersBackend.from_pretrained(checkpoint)
    text = "".join(TEXTS) + "'Twas (the).\n\n"
    assert rebuilt(file).encode(text) == original.encode(text)


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "qwen2",
        "deepseek-llm",
        "deepseek-coder",
        "refact",
        "starcoder",
        "gpt-2",
        "command-r",
    ],
)
def test_published_vocabularies_give_their_recorded_ids(name):
    """llama.cpp's source has these files, with the ids of each original tokenizer."""
    file = SOURCE / f"models/ggml-vocab-{name}.gguf"
    tokenizer = build_tokenizer(GgufModel(file, with_vocabulary=True))
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        # Before a first space, transformers' Llama tokenizer adds no other, and sentencepiece does.
        if name != "llama-spm" or not text.startswith(" "):
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            assert ids == list(map(int, line.split()))


def test_qwen3_5_cuts_and_composes_text_as_its_class_does():
    model = GgufModel(SOURCE / "models/ggml-vocab-qwen35.gguf", with_vocabulary=True)
    vocab = {token: index for index, token in enumerate(model.get("tokenizer.ggml.tokens"))}
    merges = [tuple(x.split(" ")) for x in model.get("tokenizer.ggml.merges")]
    text = "".join(TEXTS) + "re\u0301sume\u0301"
    original = transformers.Qwen3_5Tokenizer(vocab, merges)
    assert build_tokenizer(model).encode(text).ids == original.encode(text)


def test_sentencepiece_from_a_checkpoint_without_scores():
    model = GgufModel(SOURCE / "models/ggml-vocab-llama-spm.gguf", with_vocabulary=True)
    text = "".join(TEXTS) + "".join(x.read_text() for x in divergence.TEXTS)
    expected = build_tokenizer(model).encode(text).ids
    model.metadata["tokenizer.ggml.scores"] = [-1000.0] * 32000
    assert build_tokenizer(model).encode(text).ids == expected


def test_mistrals_tekken(tmp_path):
    file = Path(mistral_common.__file__).with_name("data") / "tekken_240718.json"
    (tmp_path / "tekken.json").symlink_to(file)
    vocabulary = MistralVocab(tmp_path)
    tokens, _, types = zip(*vocabulary.all_tokens(), strict=True)
    model = GgufModel(SOURCE / "models/ggml-vocab-gpt-2.gguf", with_vocabulary=True)
    stored = {
        "pre": "tekken",
        "tokens": [x.decode() for x in tokens],
        "token_type": list(map(int, types)),
    }
    stored["merges"] = vocabulary.extract_vocab_merges_from_model()
    model.metadata |= {f"tokenizer.ggml.{key}": value for key, value in stored.items()}
    text = "".join(TEXTS)
    ids = build_tokenizer(model).encode(text, add_special_tokens=False).ids
    assert ids == vocabulary.tokenizer.encode(text, bos=False, eos=False)
