"""Rebuilds a model's tokenizer, chat templates and generation config from its GGUF metadata."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers.integrations.gguf import convert_gguf_tokenizer

from vllm_piton.errors import StartupError
from vllm_piton.plugin.gguf.pre_tokenizers import ADDS_BOS, COMPOSES, IGNORES_MERGES, PATTERNS
from vllm_piton.quant.gguf.model import GgufModel

_WAY_OUT = "Give the checkpoint's tokenizer with --tokenizer."
_SPECIAL_KEYS = ("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")
# A file has one EOS, where its checkpoint may have had several. llama.cpp also stops at these.
_END_TOKENS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
        *("<end_of_turn>", "<eos>", "<|return|>", "<|call|>", "<|observation|>"),
    )
)
# Some exports of Gemma 3 call these normal tokens, which would be cut into pieces.
_TURN_TOKENS = "<start_of_turn>", "<end_of_turn>"
# The converter calls DeepSeek's marks of a tool call special, which hides them from vLLM.
_TOOL_PREFIX = "<\uff5ctool"
_SAMPLING_KEYS = (
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
)


def build_tokenizer(model: GgufModel) -> Tokenizer:
    """Return the tokenizer of a model that was opened with its vocabulary."""
    kind, tokens = model.text("tokenizer.ggml.model", "none"), _tokens(model)
    if kind not in ("gpt2", "llama"):
        raise model.error(f"has a tokenizer of the kind {kind!r}, unknown to Piton. {_WAY_OUT}")
    types = _token_types(model)
    try:
        tokenizer = (_byte_level if kind == "gpt2" else _sentencepiece)(model, tokens, types)
    except StartupError:
        raise
    # `tokenizers` raises a bare `Exception`.
    except Exception as error:
        raise model.error(f"has a damaged tokenizer ({error!s:.200}). {_WAY_OUT}") from None
    adds_bos = kind == "llama" or model.get("tokenizer.ggml.pre") in ADDS_BOS
    special = _special_tokens(model)
    first, last = (
        [special[name]] if name in special and model.metadata.get(key, default) else []
        for name, key, default in (
            ("bos", "tokenizer.ggml.add_bos_token", adds_bos),
            ("eos", "tokenizer.ggml.add_eos_token", False),
        )
    )
    tokenizer.post_processor = _framing(first, last, tokens)
    return tokenizer


def tokenizer_config(model: GgufModel) -> dict[str, Any]:
    """Return the content of tokenizer_config.json, which has the chat templates."""
    config: dict[str, Any] = {"tokenizer_class": "TokenizersBackend"}
    tokens = _tokens(model)
    config |= {f"{name}_token": tokens[index] for name, index in _special_tokens(model).items()}
    names = model.items("tokenizer.chat_templates", str, [])
    templates = {x: model.text(f"tokenizer.chat_template.{x}") for x in names}
    default = model.text("tokenizer.chat_template", None)
    if templates:
        templates |= {"default": default} if default else {}
        config["chat_template"] = [{"name": name, "template": x} for name, x in templates.items()]
    elif default:
        config["chat_template"] = default
    return config


def generation_config(model: GgufModel) -> dict[str, Any]:
    """Return the content of generation_config.json: the stop tokens, and any sampling defaults."""
    tokens = model.items("tokenizer.ggml.tokens", str, [])
    # In gpt-oss it ends only one message of an answer.
    names = _END_TOKENS - {"<|end|>"} if "<|return|>" in tokens else _END_TOKENS
    keys = (f"tokenizer.ggml.{x}_token_id" for x in ("eos", "eot", "eom"))
    stated = [model.count(key, None, least=0) for key in keys]
    typed = enumerate(zip(tokens, _token_types(model), strict=False))
    stated += (i for i, (token, kind) in typed if token in names and kind != TokenType.NORMAL)
    sampling = {name: model.number(f"general.sampling.{x}", None) for name, x in _SAMPLING_KEYS}
    sampling["top_k"] = model.count("general.sampling.top_k", None, least=-1)
    sampling = {name: value for name, value in sampling.items() if value is not None}
    stop_ids = list(dict.fromkeys(x for x in stated if x is not None))
    return {"eos_token_id": stop_ids or None, "do_sample": bool(sampling), **sampling}


def _tokens(model: GgufModel) -> list[str]:
    if not (tokens := model.items("tokenizer.ggml.tokens", str, [])):
        raise model.error(f"has no vocabulary. {_WAY_OUT}")
    return tokens


def _token_types(model: GgufModel) -> list[int]:
    def corrected(token: str, kind: int) -> int:
        if kind == TokenType.CONTROL and token.startswith(_TOOL_PREFIX):
            return TokenType.USER_DEFINED
        return TokenType.CONTROL if token in _TURN_TOKENS else kind

    tokens = model.items("tokenizer.ggml.tokens", str, [])
    types = model.items("tokenizer.ggml.token_type", int, [TokenType.NORMAL] * len(tokens))
    return list(map(corrected, tokens, types))


def _special_tokens(model: GgufModel) -> dict[str, int]:
    ids = {x: model.count(f"tokenizer.ggml.{key}_token_id", -1, -1) for x, key in _SPECIAL_KEYS}
    return {name: index for name, index in ids.items() if 0 <= index < len(_tokens(model))}


def _framing(first: list[int], last: list[int], tokens: list[str]) -> TemplateProcessing:
    """Return the step that puts these ids around a text, or around each of a pair."""

    def framed(text: str) -> list[str]:
        return [*("bos" for _ in first), text, *("eos" for _ in last)]

    special = [
        {"id": name, "ids": ids, "tokens": [tokens[x] for x in ids]}
        for name, ids in (("bos", first), ("eos", last))
    ]
    return TemplateProcessing(framed("$A"), framed("$A") + framed("$B"), special)


def _byte_level(model: GgufModel, tokens: list[str], types: list[int]) -> Tokenizer:
    """Build it directly: transformers would split DeepSeek's special tokens, and add a token."""
    if (name := model.text("tokenizer.ggml.pre", "default")) not in PATTERNS:
        raise model.error(f"has the pre-tokenizer {name!r}, unknown to Piton. {_WAY_OUT}")
    merges: Any = [tuple(x.split(" ")) for x in model.items("tokenizer.ggml.merges", str)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(BPE(vocab, merges, ignore_merges=name in IGNORES_MERGES))
    if name in COMPOSES:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(x), "isolated") for x in PATTERNS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def _sentencepiece(model: GgufModel, tokens: list[str], types: list[int]) -> Tokenizer:
    scores = model.items("tokenizer.ggml.scores", float)
    # Without a tokenizer.model, the converter gives all one score. Ids are in the order of merging.
    if len({x for x, kind in zip(scores, types, strict=True) if kind == TokenType.NORMAL}) == 1:
        scores = [_rank_score(index, token) for index, token in enumerate(tokens)]
    stored = {"tokenizer_type": "llama", "tokens": tokens, "scores": scores, "token_type": types}
    tokenizer, _ = convert_gguf_tokenizer(model.architecture, stored)
    if model.architecture != "gemma3" and model.get("tokenizer.ggml.add_space_prefix") is False:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        spaces = decoders.Replace("\u2581", " ")
        tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _rank_score(index: int, token: str) -> float:
    """Return a score like sentencepiece's: falling with the id, and least for runs of spaces."""
    return -index if token.strip("\u2581") else -1e9
