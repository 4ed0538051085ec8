"""Where a `TokenizerSpec` comes from: vLLM's tokenizer, a model's files, or nothing at all."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from vllm_aici.vocabulary.encoders import added_tokens, read_tokenizer
from vllm_aici.vocabulary.spec import TokenizerSpec

_TEMPLATE_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_spec() -> TokenizerSpec:
    """Each byte is its own id. 256 is the EOS, `<|im_end|>`, and 257 is `<|im_start|>`."""
    return TokenizerSpec(
        vocab_size=258,
        eos_ids=(256,),
        tokens=(*(bytes([byte]) for byte in range(256)), b"", b""),
        special_tokens=(("<|im_end|>", 256), ("<|im_start|>", 257)),
        chat_template=_CHATML,
    )


def load_spec(name_or_path: str | Path) -> TokenizerSpec:
    """Read a model's folder, its `tokenizer.json`, a GGUF file or a Hugging Face model."""
    path = Path(name_or_path)
    if path.suffix.lower() == ".gguf":
        from vllm_aici.vocabulary.gguf import GgufTokenizer

        return GgufTokenizer(path).spec()

    def read(filename: str) -> str:
        if path.is_file():
            file = path if filename == "tokenizer.json" else path.with_name(filename)
        else:
            file = path / filename if path.is_dir() else _download(str(name_or_path), filename)
        return file.read_text(encoding="utf-8-sig") if file.is_file() else ""

    if not (tokenizer_json := read("tokenizer.json")):
        raise ValueError(f"found no tokenizer.json for {str(name_or_path)!r}")
    settings = json.loads(read("special_tokens_map.json") or "{}")
    settings |= json.loads(read("tokenizer_config.json") or "{}")
    model = json.loads(read("config.json") or "{}")
    generation = json.loads(read("generation_config.json") or "{}")

    named = {key: _spelling(settings[key]) for key in _TEMPLATE_TOKENS if settings.get(key)}
    spec = _huggingface_spec(tokenizer_json, named.values())
    eos_ids = [token for name, token in spec.special_tokens if name == named.get("eos_token")]
    for config in (generation, model):
        found = config.get("eos_token_id")
        eos_ids += [found] if isinstance(found, int) else found or []
    if not eos_ids:
        raise ValueError(f"the configuration of {str(name_or_path)!r} names no EOS token")
    spec = replace(
        spec,
        vocab_size=model.get("vocab_size", spec.vocab_size),
        eos_ids=tuple(dict.fromkeys(eos_ids)),
    )
    return _with_chat(spec, read("chat_template.jinja") or settings.get("chat_template"), named)


def spec_from_tokenizer(
    tokenizer: Any, *, vocab_size: int, eos_ids: Iterable[int], chat_template: str | None = None
) -> TokenizerSpec:
    """Describe one of vLLM's tokenizers. `chat_template` overrides the tokenizer's own."""
    # Mistral's tokenizers wrap mistral_common's, which wrap tiktoken or SentencePiece.
    inner = getattr(tokenizer, "tokenizer", None)
    if hasattr(getattr(tokenizer, "backend_tokenizer", None), "to_str"):
        named = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        spec = _huggingface_spec(tokenizer.backend_tokenizer.to_str(), named.values())
        chat_template = chat_template or tokenizer.chat_template
    elif inner is not None and (read := _MISTRAL_READERS.get(type(inner).__name__)):
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        spec = read(inner)
        chat_template = _mistral_template(inner)
    else:
        raise ValueError(
            f"AICI does not support the tokenizer {type(tokenizer).__name__}: "
            "it needs a fast Hugging Face tokenizer or one of Mistral's"
        )
    spec = replace(spec, vocab_size=vocab_size, eos_ids=tuple(eos_ids))
    return _with_chat(spec, chat_template, named)


def _download(repository: str, filename: str) -> Path:
    """The file's place in the Hub's cache; a path that does not exist if it has no such file."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        # The cache also remembers which files are missing, so a known model costs no request.
        found = try_to_load_from_cache(repository, filename)
        found = found or hf_hub_download(repository, filename)
    except LocalEntryNotFoundError as error:
        # A mirror answers for a missing file with a bare 404. Offline, the cache is all there is.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status != 404 and not constants.HF_HUB_OFFLINE:
            cause = error.__cause__ or error
            raise ValueError(f"cannot fetch {filename} of {repository!r}: {cause}") from error
        found = None
    except EntryNotFoundError:
        found = None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the tokenizer {repository!r}: {error}") from error
    return Path(found) if isinstance(found, str) else Path(repository, filename)


def _spelling(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _with_chat(spec: TokenizerSpec, template: Any, named: Mapping[str, str]) -> TokenizerSpec:
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    templates = template if isinstance(template, dict) else {"default": template}
    return replace(
        spec,
        chat_template=templates.get("default"),
        tool_chat_template=templates.get("tool_use"),
        template_tokens=tuple(named.items()),
    )


def _huggingface_spec(tokenizer_json: str, named_tokens: Iterable[str]) -> TokenizerSpec:
    try:
        tokenizer = read_tokenizer(tokenizer_json)
    except Exception as error:  # the library has no narrower type
        raise ValueError(f"cannot read tokenizer.json: {error}") from error
    piece_bytes = _piece_decoder(json.loads(tokenizer_json).get("decoder"))
    added = added_tokens(tokenizer)
    pieces = tokenizer.get_vocab()
    special = {entry.content for entry in added.values() if entry.special}.union(named_tokens)

    tokens = [b""] * (max(pieces.values()) + 1)
    for piece, token in pieces.items():
        if piece not in special:
            literal = token in added and piece_bytes is _byte_level_bytes
            tokens[token] = piece.encode() if literal else piece_bytes(piece)
    return TokenizerSpec(
        vocab_size=len(tokens),
        eos_ids=(),
        tokens=tuple(tokens),
        special_tokens=tuple((name, pieces[name]) for name in sorted(special) if name in pieces),
        added_ids=tuple(sorted(token for token in added if tokens[token])),
        encoder="huggingface",
        model=tokenizer_json.encode(),
    )


def _piece_decoder(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    kinds = {stage["type"] for stage in decoder.get("decoders", [decoder])} if decoder else set()
    if "ByteLevel" in kinds:
        return _byte_level_bytes
    if kinds & {"ByteFallback", "Metaspace", "Replace"}:
        return _sentencepiece_bytes
    raise ValueError(
        f"AICI does not support tokenizers with the decoder {' and '.join(kinds) or 'None'}: "
        "their tokens have no fixed bytes"
    )


# Byte-level BPE writes a visible byte as that character, and the others from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_UNHIDE = {0x100 + position: byte for position, byte in enumerate(_HIDDEN_BYTES)}


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_UNHIDE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _mistral_template(tokenizer: Any) -> str:
    """Mistral's tokenizers format chats in Python, which their library can restate in Jinja."""
    from mistral_common.integrations.chat_templates import chat_templates

    return chat_templates.convert_tokenizer_to_chat_template(tokenizer.file_path)


def _tekken_spec(tekken: Any) -> TokenizerSpec:
    special = range(tekken.num_special_tokens)
    ids = range(tekken.n_words)
    return TokenizerSpec(
        vocab_size=len(ids),
        eos_ids=(),
        tokens=tuple(b"" if t in special else tekken.id_to_byte_piece(t) for t in ids),
        special_tokens=tuple((tekken.id_to_piece(token), token) for token in special),
        encoder="tiktoken",
        model=tekken._model._pat_str.encode(),
    )


def _sentencepiece_spec(tokenizer: Any) -> TokenizerSpec:
    model = tokenizer._model
    pieces = [model.id_to_piece(token) for token in range(model.get_piece_size())]
    special = {p: t for t, p in enumerate(pieces) if model.is_control(t) or model.is_unknown(t)}
    return TokenizerSpec(
        vocab_size=len(pieces),
        eos_ids=(),
        tokens=tuple(b"" if piece in special else _sentencepiece_bytes(piece) for piece in pieces),
        special_tokens=tuple(special.items()),
        encoder="sentencepiece",
        model=model.serialized_model_proto(),
    )


_MISTRAL_READERS = {"Tekkenizer": _tekken_spec, "SentencePieceTokenizer": _sentencepiece_spec}
