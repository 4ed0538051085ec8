"""The `aici_host_*` functions. Each takes the caller's memory, then the import's arguments."""

import struct
from enum import IntEnum
from typing import Literal

import msgspec
from msgspec import Struct, field

from vllm_aici import protocol
from vllm_aici.controller.link import Link
from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.wasm.memory import Memory
from vllm_aici.runtimes.wasm.trie import trie_blob

_FEATURES = (b"fork", b"backtrack", b"ff_tokens")


class Blob(IntEnum):
    MODULE_ARG = 1
    TOKENIZE = 2
    TOKENS = 3
    PROCESS_ARG = 4
    STORAGE_RESULT = 5
    TRIE = 100


class _ReadVar(Struct):
    name: protocol.Name


class _WriteVar(Struct):
    name: protocol.Name
    value: str  # in hex
    op: Literal["Set", "Append"]
    when_version_is: protocol.Count | None = None


class _StorageCommand(Struct):
    read: _ReadVar | None = field(name="ReadVar", default=None)
    write: _WriteVar | None = field(name="WriteVar", default=None)


class Host:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._blobs: dict[int, bytes] = {
            Blob.MODULE_ARG: link.arg.encode(),
            Blob.TOKENS: b"",
            Blob.PROCESS_ARG: b"",
        }
        self.masks: list[bytes] = []  # of the current call; a handle is an index
        self.result: bytes | None = None

    def begin_call(self, argument: object) -> None:
        self._blobs[Blob.PROCESS_ARG] = msgspec.json.encode(argument)
        self.masks = []
        self.result = None

    def read_blob(self, memory: Memory, blob: int, destination: int, size: int) -> int:
        if blob == Blob.TRIE and blob not in self._blobs:
            vocabulary = self._link.vocabulary
            self._blobs[blob] = trie_blob(vocabulary.tokens, vocabulary.eos_ids[0])
        if blob not in self._blobs:
            raise ControllerError(f"there is no blob {blob}")
        memory.write(destination, self._blobs[blob][:size])
        return len(self._blobs[blob])

    def module_arg(self, memory: Memory) -> int:
        return Blob.MODULE_ARG

    def tokens(self, memory: Memory) -> int:
        return Blob.TOKENS

    def process_arg(self, memory: Memory) -> int:
        return Blob.PROCESS_ARG

    def token_trie(self, memory: Memory) -> int:
        return Blob.TRIE

    def tokenize(self, memory: Memory, source: int, size: int) -> int:
        tokens = self._link.vocabulary.tokenize(memory.read(source, size))
        self._blobs[Blob.TOKENIZE] = struct.pack(f"<{len(tokens)}I", *tokens)
        return Blob.TOKENIZE

    def storage_cmd(self, memory: Memory, source: int, size: int) -> int:
        try:
            call = _storage_call(memory.read(source, size))
        except (msgspec.DecodeError, ValueError) as error:
            raise ControllerError(f"invalid storage command: {error}") from None
        reply: dict[str, dict[str, object]]
        match self._link.call(call, protocol.Message):
            case protocol.Written(version):
                reply = {"WriteVar": {"version": version}}
            case protocol.Variable(bytes(value), version):
                reply = {"ReadVar": {"version": version, "value": value.hex()}}
            case _:
                reply = {"VariableMissing": {}}
        self._blobs[Blob.STORAGE_RESULT] = msgspec.json.encode(reply)
        return Blob.STORAGE_RESULT

    def return_logit_bias(self, memory: Memory, source: int) -> int:
        self.masks.append(memory.read(source, protocol.mask_bytes(self._link.vocabulary.size)))
        return len(self.masks) - 1

    def return_process_result(self, memory: Memory, source: int, size: int) -> None:
        self.result = memory.read(source, size)

    def self_seq_id(self, memory: Memory) -> int:
        return self._link.seq_id

    def eos_token(self, memory: Memory) -> int:
        return self._link.vocabulary.eos_ids[0]

    def get_config(self, memory: Memory, source: int, size: int) -> int:
        return int(memory.read(source, size) in _FEATURES)

    def stop(self, memory: Memory) -> None:
        raise ControllerError("the module called aici_host_stop; its logs may say why")


def _storage_call(json: bytes) -> protocol.ReadVar | protocol.WriteVar:
    match msgspec.json.decode(json, type=_StorageCommand):
        case _StorageCommand(_ReadVar(name), None):
            return protocol.ReadVar(name)
        case _StorageCommand(None, _WriteVar(name, value, op, version)):
            return protocol.WriteVar(name, bytes.fromhex(value), op, version)
    raise ValueError("expected exactly one of ReadVar, WriteVar")
