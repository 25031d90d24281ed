"""How each byte-level tokenizer cuts text before BPE. A GGUF file has only its name for that.

transformers knows the tokenizers that take one pattern. The others here take several in turn.
"""

from types import MappingProxyType

from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS as _KNOWN,
)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# Letters that have a case, without those that DeepSeek's list leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{a7ff}\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_UPPER, _LOWER = (
    rf"[{x}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for x in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# By `tokenizer.ggml.pre`.
PATTERNS = MappingProxyType(
    {name: (pattern,) for name, pattern in _KNOWN.items()}
    | dict.fromkeys(("gpt-2", "olmo", "granite-docling"), (_GPT2,))
    | dict.fromkeys(("smollm", "refact", "starcoder", "command-r"), (_DIGIT, _GPT2))
    | dict.fromkeys(("glm4", "glm5", "chatglm-bpe"), (_KNOWN["llama3"],))
    | {
        "pixtral": (_KNOWN["tekken"],),
        "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT),
        "deepseek-llm": _DEEPSEEK_V2,
        "deepseek-v3": _DEEPSEEK_V3,
        "kimi-k2": (_KIMI,),
    }
)
# These begin a text with BOS unless the file says otherwise.
ADDS_BOS = frozenset(("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral"))
# These take a word that is a token as it is, whatever the merges would make of it.
IGNORES_MERGES = ADDS_BOS | {"glm4", "glm5", "gpt-4o", "kimi-k2"}
# These compose Unicode's accents first, as NFC.
COMPOSES = frozenset(("qwen2", "qwen35", "deepseek-r1-qwen", "command-r", "olmo"))
