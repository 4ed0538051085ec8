"""A GGUF file's tokenizer, which is llama.cpp's own.

llama.cpp splits text by rules that the file only names, so nothing else would agree with it on
every model. Once loaded it needs no file and no thread, and so it works in the jail.
"""

import ctypes
import itertools
import logging
import os
from collections import deque
from pathlib import Path
from typing import Any

import regex

from vllm_aici.vocabulary.spec import TokenizerSpec

# OpenMP reads this as it loads. By default its threads spin for milliseconds at each of a pass's
# hundreds of barriers, which made passes ten times slower while other programs were busy.
_environment = {} if "GOMP_SPINCOUNT" in os.environ else {"GOMP_SPINCOUNT": "1000"}
os.environ.update(_environment)
try:
    import llama_cpp as llama
except ImportError as error:
    raise ValueError("a GGUF model needs llama.cpp: pip install 'vllm-aici[llama]'") from error
finally:
    for _name in _environment:
        del os.environ[_name]

logger = logging.getLogger(__name__)

_ERROR_LEVEL = 4  # ggml's; llama-cpp-python's own table of levels is out of date
_SPECIAL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = llama.LLAMA_TOKEN_ATTR_USER_DEFINED
# For many models llama.cpp finds words with std::regex, which recurses for each character and
# crashes on a long one. So a longer word than this is given to it in parts.
_MAX_WORD_CHARS = 4096
_WORDS = regex.compile(r"[\r\n/]{2,}|[\p{L}\p{M}]+|\p{N}+|\s+|[^\s\p{L}\p{N}]+")
_errors: deque[str] = deque(maxlen=8)


@llama.llama_log_callback
def _log(level: int, text: bytes, _: Any) -> None:
    line = text.decode(errors="replace").strip()
    logger.debug("%s", line)
    if level == _ERROR_LEVEL:
        _errors.append(line)


llama.llama_log_set(_log, ctypes.c_void_p(0))


def take_error() -> str:
    """llama.cpp's calls only fail, and say why in its log. The first line has the cause."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause


def load_model(path: Path, params: Any) -> Any:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file")
    _errors.clear()
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), params)):
        raise ValueError(f"cannot load {path}, which may be cut or unsupported: {take_error()}")
    return model


class GgufTokenizer:
    def __init__(self, path: Path, add_space: bool = True) -> None:
        """Without `add_space`, a SentencePiece model puts no space before the text."""
        params = llama.llama_model_default_params()
        params.vocab_only = True
        no_devices = (ctypes.c_void_p * 1)()  # so that no GPU is opened
        params.devices = ctypes.addressof(no_devices)
        if not add_space:
            params.kv_overrides = overrides = (llama.llama_model_kv_override * 2)()
            overrides[0].key = b"tokenizer.ggml.add_space_prefix"
            overrides[0].tag = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL
        self._path = path
        self._model = load_model(path, params)
        self._vocab = llama.llama_model_get_vocab(self._model)
        self.kind = llama.llama_vocab_type(self._vocab)
        if self.kind not in (llama.LLAMA_VOCAB_TYPE_BPE, llama.LLAMA_VOCAB_TYPE_SPM):
            raise ValueError(f"{path} has neither a BPE nor a SentencePiece vocabulary")

    def keeping_spaces(self) -> "GgufTokenizer":
        if self.kind == llama.LLAMA_VOCAB_TYPE_BPE:
            return self
        return GgufTokenizer(self._path, add_space=False)

    def encode(self, text: str, add_bos: bool = False, special: bool = False) -> list[int]:
        cuts = [0]
        if self.kind == llama.LLAMA_VOCAB_TYPE_BPE and len(text) > _MAX_WORD_CHARS:
            for word in _WORDS.finditer(text):
                cuts += range(*word.span(), _MAX_WORD_CHARS)[1:]
        tokens = []
        for start, end in itertools.pairwise([*cuts, len(text)]):
            tokens += self._encode(text[start:end].encode(), add_bos and not start, special)
        return tokens

    def _encode(self, data: bytes, add_bos: bool, special: bool) -> list[int]:
        room = 3 * len(data) + 8  # SentencePiece may spell a space by the three bytes of its mark
        ids = (llama.llama_token * room)()
        return ids[
            : llama.llama_tokenize(self._vocab, data, len(data), ids, room, add_bos, special)
        ]

    def spec(self) -> TokenizerSpec:
        vocab = self._vocab
        ids = range(llama.llama_vocab_n_tokens(vocab))
        named = {
            "bos_token": llama.llama_vocab_bos(vocab),
            "eos_token": llama.llama_vocab_eos(vocab),
        }
        ends = [named["eos_token"], *(t for t in ids if llama.llama_vocab_is_eog(vocab, t))]
        special = (t for t in ids if llama.llama_vocab_get_attr(vocab, t) & _SPECIAL)
        added = (t for t in ids if llama.llama_vocab_get_attr(vocab, t) & _ADDED)
        return TokenizerSpec(
            vocab_size=len(ids),
            eos_ids=tuple(dict.fromkeys(ends)),
            tokens=tuple(map(self._piece, ids)),
            special_tokens=tuple((self._name(token), token) for token in special),
            added_ids=tuple(added),
            encoder="gguf",
            model=os.fsencode(self._path.resolve()),
            chat_template=self._template(None),
            tool_chat_template=self._template(b"tool_use"),
            template_tokens=tuple((key, self._name(t)) for key, t in named.items() if t >= 0),
        )

    def _piece(self, token: int, room: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        length = llama.llama_token_to_piece(self._vocab, token, buffer, room, 0, False)
        return buffer.raw[:length] if length >= 0 else self._piece(token, -length)

    def _name(self, token: int) -> str:
        return llama.llama_vocab_get_text(self._vocab, token).decode(errors="replace")

    def _template(self, name: bytes | None) -> str | None:
        source = llama.llama_model_chat_template(self._model, name)
        return source.decode() if source else None
