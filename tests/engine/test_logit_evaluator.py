"""The checker and the evaluator under seeded random formulas, with torch and with NumPy."""

import math
import random

import msgspec
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_aici import protocol as p
from vllm_aici.logits import operations
from vllm_aici.logits.analysis import analyze, check_programs
from vllm_aici.logits.arrays import NumpyArrays, TorchArrays
from vllm_aici.logits.batch import Batch
from vllm_aici.logits.evaluator import Inputs
from vllm_aici.logits.readouts import decode

SIZE, ROWS = 40, 3
INPUTS = "raw follower ids set state banned seed length sampled floats ints context last"
ARITIES = {
    **dict.fromkeys(INPUTS.split(), 0),
    **{op: arity for op, (arity, _, _) in operations.ELEMENTWISE.items()},
    **dict.fromkeys(sorted(operations.REDUCTIONS | operations.SCANS), 1),
    **dict.fromkeys(("argmax", "argsort", "argtopk", "flip", "head", "repeats"), 1),
    **dict.fromkeys(("where", *sorted(operations.SCATTERS)), 3),
    "index": 2,
}
FLOATS = 0, 1, -1, 0.5, 3, 1e30, -1e30, math.inf, -math.inf, math.nan
INTS = 0, 1, -1, 7, SIZE, -(1 << 63), (1 << 63) - 1


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def random_formula(chance, ops=tuple(ARITIES)):
    """Of the nodes that the type rules accept. Every number among them is observed."""
    nodes, types, late = [p.Node("logits")], [operations.Type("float", SIZE)], [False]
    while len(nodes) < 50:
        op = chance.choice(ops)
        for _ in range(12):
            args = tuple(chance.randrange(len(nodes)) for _ in range(ARITIES[op]))
            node = p.Node(op, args, chance.choice((0, 1, 3, SIZE)))
            try:
                types.append(operations.type_of(op, [types[a] for a in args], node.size, SIZE))
            except (TypeError, ValueError):
                continue
            nodes.append(node)
            late.append(op == "sampled" or any(late[a] for a in args))
            break
    rows = [i for i, t in enumerate(types) if t == types[0] and not late[i]]
    numbers = [i for i, t in enumerate(types) if t == ("float", 0)]
    updates = tuple(chance.choice(numbers) for node in nodes if node.op == "state")
    return p.Formula(tuple(nodes), chance.choice(rows), tuple(numbers[:32]), updates)


def with_values(formula, chance, floats=FLOATS):
    counts = analyze(formula, SIZE).counts
    program = p.LogitProgram(
        formula,
        np.float32(chance.choices(floats, k=counts["floats"])).tobytes(),
        np.int64(chance.choices(INTS, k=counts["ints"])).tobytes(),
        chance.randbytes(p.mask_bytes(SIZE) * counts["set"]),
        tuple((key, 1.0) for key in range(counts["state"])),
        (p.Follower((1,), 0),) * counts["follower"],
        tuple(map(str, formula.observed)),
    )
    return p.Sampling(track=True, entropy=True, top=2, programs=(program,))


def evaluate(xp, samplings, rows):
    """Row `i` has its own logits, mask and length, whichever batch it is in."""
    (program,) = samplings[0].programs
    noise = [np.random.default_rng(i) for i in rows]
    raw = np.float32([n.normal(size=SIZE) for n in noise])
    masked = np.where([n.random(SIZE) < 0.8 for n in noise], raw, np.float32(-math.inf))
    batch = Batch(xp, samplings, rows, SIZE)
    lengths = [2 + 5 * (i % 7) for i in rows]
    context = np.full((len(rows), max(batch.window, *lengths)), -1)
    for row, length, n in zip(context, lengths, noise, strict=True):
        row[-length:] = n.integers(3, size=length)
    states = np.ones((len(rows), len(program.states)), np.float32)
    inputs = Inputs(
        *map(xp.load, (raw, context, np.array(lengths)[:, None])),
        xp.load(states) if program.states else None,
        [xp.load(-raw)] * len(program.followers),
    )
    logits = batch.transform(xp.load(masked.copy()), inputs)
    kept = xp.copy(logits)
    logits += 1  # as a sampler may
    readouts, _ = batch.finish(xp.load(np.array(rows)[:, None] % SIZE))
    return masked, kept, readouts


@pytest.mark.parametrize("xp", [NumpyArrays(), TorchArrays("cpu")], ids=["numpy", "torch"])
def test_whatever_the_checker_accepts_is_safe_and_keeps_to_its_own_row(xp):
    used, faults = set(), 0
    for seed in range(150):
        chance = random.Random(seed)
        formula = random_formula(chance)
        used |= {node.op for node in formula.nodes}
        samplings = [with_values(formula, chance) for _ in range(ROWS)]
        with np.errstate(all="ignore"):
            masked, logits, readouts = map(np.asarray, evaluate(xp, samplings, range(ROWS)))
            _, alone, readouts_alone = map(np.asarray, evaluate(xp, samplings[:1], [0]))
        assert logits.dtype == np.float32 and (abs(logits.max(1)) < 1e30).all(), seed
        for sampling, before, after, row in zip(samplings, masked, logits, readouts, strict=True):
            fault = decode(sampling, 0, row.tolist(), SIZE).fault
            assert fault or (after[before == -math.inf] == -math.inf).all(), seed
            faults += bool(fault)
        np.testing.assert_allclose(logits[0], alone[0], 1e-3, 1e-4, err_msg=str(seed))
        np.testing.assert_allclose(readouts[0], readouts_alone[0], 1e-3, 1e-4, err_msg=str(seed))
    assert used == {"logits", *ARITIES} and 20 < faults < 300


def test_torch_and_numpy_agree():
    """Without the operations that magnify the last bit, or that choose among equals."""
    touchy = {"int", "eq", "ne", "lt", "le", "argtopk", "argsort", "argmax", "pow", "div", "log"}
    touchy |= {"unit", "mix", "seed", "ints", "cumprod", "scatter_prod"}
    for seed in range(100):
        chance = random.Random(seed)
        formula = random_formula(chance, [op for op in ARITIES if op not in touchy])
        samplings = [with_values(formula, chance, (0.5, -1, 2)) for _ in range(ROWS)]
        with np.errstate(all="ignore"):
            ours, theirs = (
                evaluate(xp, samplings, range(ROWS)) for xp in (NumpyArrays(), TorchArrays("cpu"))
            )
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a, b, 1e-3, 1e-3, err_msg=str(seed))


def test_rows_that_are_read_in_blocks_get_their_own_log_probabilities():
    rows, size = 7, 100_000
    raw = 9 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))
    expected, tokens = raw.log_softmax(1), torch.arange(rows)[:, None]
    sampling = p.Sampling(track=True, top=1)
    batch = Batch(TorchArrays("cpu"), [sampling] * rows, [0] * rows, size)
    batch.transform(raw.masked_fill(torch.arange(size) > 9, -math.inf), Inputs(raw=raw))
    for row, values in enumerate(batch.finish(tokens)[0].tolist()):
        step, own = decode(sampling, row, values, size).step, expected[row]
        assert step.logprob == pytest.approx(own[row].item(), rel=1e-6)
        assert step.log_kept_mass == pytest.approx(own[:10].logsumexp(0).item(), rel=1e-5)
        assert step.top == [(own.argmax().item(), own.max().item())]


def test_a_damaged_program_is_refused_or_safe():
    refused = accepted = 0
    for seed in range(30):
        chance = random.Random(seed)
        encoded = msgspec.msgpack.encode(with_values(random_formula(chance), chance).programs)
        for _ in range(30):
            damaged = bytearray(encoded)
            damaged[chance.randrange(len(damaged))] = chance.choice((0, 1, 2, 9, 49, 127, 255))
            try:
                programs = msgspec.msgpack.decode(damaged, type=tuple[p.LogitProgram, ...])
                check_programs(programs, SIZE)
            except (msgspec.DecodeError, ValueError):
                refused += 1
                continue
            accepted += 1
            _, logits, _ = evaluate(TorchArrays("cpu"), [p.Sampling(programs=programs)], [0])
            assert logits.max().abs() < 1e30
    assert refused > 100 and accepted > 30


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_calls_do_not_grow_with_rows_and_never_read_the_device():
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    for seed in range(4):
        chance = random.Random(seed)
        formula, counts = random_formula(chance), []
        for rows in 7, 70:
            samplings = [with_values(formula, chance) for _ in range(rows)]
            with Calls() as calls:
                evaluate(TorchArrays(torch.device("meta")), samplings, range(rows))
            counts.append(calls.count)
        assert counts[0] == counts[1] > 50
