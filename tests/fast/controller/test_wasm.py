import json
import random
import struct

import pytest
import wasmtime

from pyaici import testing
from tests.languages import program
from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.wasm import compile_module
from vllm_aici.runtimes.wasm.trie import trie_blob
from vllm_aici.vocabulary import Vocabulary, byte_spec

A, B, X = Vocabulary(byte_spec()).tokenize("abx")

# Scratch space is at 0, and data from 4096 on, a kilobyte apiece.
TEMPLATE = """(module
  (import "env" "aici_host_return_process_result" (func $return (param i32 i32)))
  (import "env" "aici_host_return_logit_bias" (func $bias (param i32) (result i32)))
  (import "env" "aici_host_read_blob" (func $read (param i32 i32 i32) (result i32)))
  (import "env" "aici_host_storage_cmd" (func $storage (param i32 i32) (result i32)))
  (import "env" "aici_host_stop" (func $stop))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_close" (func $close (param i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") 1)
  (global $step (mut i32) (i32.const 0))
  {data}
  (func $log (param $blob i32)
    (i32.store (i32.const 0) (i32.const 16))
    (i32.store (i32.const 4) (call $read (local.get $blob) (i32.const 16) (i32.const 1000)))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))
  (func (export "aici_init"))
  (func (export "aici_panic") (call $log (i32.const 1)))
  (func (export "aici_create") (result i32) (i32.const 0))
  (func (export "aici_init_prompt") (param i32) (call $return {prompt}))
  (func $mid (export "aici_mid_process") (param i32)
    (global.set $step (i32.add (global.get $step) (i32.const 1)))
    {steps}
    (call $log (i32.const 4))
    (call $return {stop})))"""


class Module:
    def __init__(self):
        self.data = []

    def put(self, value):
        """Store bytes or JSON, and return the code that pushes its address and size."""
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        address = 4096 + 1024 * len(self.data)
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self.data.append(f'(data (i32.const {address}) "{escaped}")')
        return f"(i32.const {address}) (i32.const {len(data)})"

    def answer(self, *branches):
        return f"(call $return {self.put({'branches': branches})}) (return)"

    def build(self, *steps):
        code = "".join(
            f"(if (i32.eq (global.get $step) (i32.const {number})) (then {step}))"
            for number, step in enumerate(steps, 1)
        )
        prompt, stop = self.put({"prompt": [X]}), self.put({"branches": []})
        text = TEMPLATE.format(data="".join(self.data), prompt=prompt, steps=code, stop=stop)
        return bytes(wasmtime.wat2wasm(text))

    def run(self, *steps, **options):
        return testing.run(program("wasm", self.build(*steps), "c.wasm"), prompt="p", **options)


def test_a_compiled_module_sets_the_prompt_masks_and_splices():
    module = Module()
    splice = {"when_sampled": [B], "backtrack": 1, "ff_tokens": [A, A]}
    mask = module.put((1 << B).to_bytes(64, "little"))
    step = f"{mask} drop (call $bias) drop " + module.answer(
        {"sample_mask": 0, "splices": [splice]}
    )
    compiled = compile_module(module.build(step))
    (fork,) = testing.run(program("wasm", compiled, "c.wasm"), prompt="p", script="z").forks
    assert (fork.error, fork.token_ids) == ("", [X, A, A])
    assert json.loads(fork.logs) == dict(backtrack=0, tokens=[A, A], sampled=B, fork_group=[0])


def test_each_fork_goes_on_with_a_copy_of_the_instance():
    module = Module()
    branches = [{"splices": [{"backtrack": 0, "ff_tokens": [token]}]} for token in (A, B)]
    forks = module.run(module.answer(*branches)).forks
    assert [fork.token_ids for fork in forks] == [[X, A], [X, B]]
    assert [json.loads(fork.logs)["fork_group"] for fork in forks] == [[0, 1], [0, 1]]


def test_storage():
    def write(op, version):
        return {"WriteVar": {"name": "v", "value": "61", "op": op, "when_version_is": version}}

    exchanges = [
        ({"ReadVar": {"name": "v"}}, {"VariableMissing": {}}),
        (write("Set", None), {"WriteVar": {"version": 1}}),
        (write("Append", 1), {"WriteVar": {"version": 2}}),
        (write("Set", 1), {"ReadVar": {"version": 2, "value": "6161"}}),
    ]
    module = Module()
    step = "".join(f"(call $log (call $storage {module.put(call)}))" for call, _ in exchanges)
    replies = "".join(json.dumps(reply, separators=(",", ":")) for _, reply in exchanges)
    assert module.run(step).forks[0].logs.startswith(replies)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("unreachable", "unreachable"),
        ("(call $stop)", "aici_host_stop"),
        ("(call $exit (call $close (i32.const 3)))", "status 8"),
        ("(call $return (i32.const -1) (i32.const 9))", "outside the module's"),
        ("(drop (i32.load (i32.const 65536)))", "out of bounds"),
        ("(call $mid (i32.const 0))", "stack exhausted"),
        ("(call $log (i32.const 7))", "no blob 7"),
        ("(drop (call $storage (i32.const 0) (i32.const 1)))", "invalid storage command"),
    ],
)
def test_a_trap_fails_the_fork_with_its_stack_and_logs(code, message):
    # The second step recurses with no call to the host, which would use up the CPU limit first.
    again = "(global.set $step (i32.const 1)) (call $mid (i32.const 0))"
    (fork,) = Module().run(f"(call $log (i32.const 1)) {code}", again, arg="said").forks
    assert fork.finish_reason == "fail"
    assert message in fork.error and "!mid" in fork.error
    assert fork.logs.startswith("said")


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (None, "did not call aici_host_return_process_result"),
        ({"sample_mask": 0}, "not a handle"),
        ({"splices": [{"backtrack": -1, "ff_tokens": []}]}, "$.branches[0].splices[0].backtrack"),
        ({"splices": [{"backtrack": 0, "ff_tokens": [99999]}]}, "99999"),
    ],
)
def test_a_protocol_error_calls_aici_panic(branch, message):
    module = Module()
    (fork,) = module.run(module.answer(branch) if branch else "(return)", arg="panic").forks
    assert message in fork.error
    assert fork.logs.startswith("panic")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (b"text", "not a Wasm module"),
        (b"\0asm\1\0\0\0\7", "invalid Wasm module"),
        ("(module)", "its memory"),
        ('(module (memory (export "memory") 1))', "does not export aici_init"),
        ('(module (import "env" "open" (func)))', "imports env.open"),
        ('(module (import "env" "aici_host_tokenize" (func)))', "(i32, i32) -> i32"),
    ],
)
def test_compiling_names_what_is_wrong(module, message):
    with pytest.raises(ControllerError) as raised:
        compile_module(module if isinstance(module, bytes) else bytes(wasmtime.wat2wasm(module)))
    assert message in str(raised.value)


def trie_nodes(ids, prefix=b"", pops=0):
    """The layout by its recursive definition."""
    following = sorted({t[len(prefix)] for t in ids if t.startswith(prefix) and t != prefix})
    below = []
    for byte in following:
        below += trie_nodes(ids, prefix + bytes([byte]), pops + 1 if byte == following[-1] else 1)
    word = ids.get(prefix, 0xFFFFFF) << 8 | (prefix[-1] if prefix else 0xFF)
    return [(word, (1 + len(below)) << 8 | pops), *below]


@pytest.mark.parametrize("seed", range(3))
def test_the_trie_blob(seed):
    noise = random.Random(seed)
    tokens = [bytes(noise.choices(b"\0ab\xff", k=noise.randrange(6))) for _ in range(100)]
    blob = trie_blob(tokens, 7)
    nodes = trie_nodes({text: token for token, text in enumerate(tokens) if text})
    data = b"".join(tokens)
    assert struct.unpack_from("<7I", blob) == (
        0x558B6FD3,
        28,
        8 * len(nodes),
        400,
        len(data),
        100,
        7,
    )
    end = 28 + 8 * len(nodes)
    assert list(struct.iter_unpack("<II", blob[28:end])) == nodes
    spans = struct.unpack_from("<100I", blob, end)
    assert [blob[end + 400 + (span >> 10) :][: span & 1023] for span in spans] == tokens
