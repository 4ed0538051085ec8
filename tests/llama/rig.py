"""An engine in the tests' own process, and an uncached reference to compare it with."""

import contextlib
import json
import threading

import llama_cpp
import numpy as np

from vllm_aici.backends.llamacpp.engine import Engine
from vllm_aici.backends.llamacpp.options import LlamaOptions
from vllm_aici.config import Config
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.transcript import Transcript
from vllm_aici.protocol import Program, RequestInfo

TIMEOUT_S = 120


class Rig:
    def __init__(self, path, **options):
        config = Config(spare_sandboxes=2, init_timeout_ms=60_000)
        self.engine = Engine(path, LlamaOptions(threads=1, **options), config)
        self.vocabulary = self.engine.context.vocabulary
        self.passes = []  # the chunks of each
        decode = self.engine.llama.decode
        self.engine.llama.decode = lambda chunks: self.passes.append(chunks) or decode(chunks)

    def close(self):
        self.engine.close()

    def job(self, source, prompt, arg=None, max_tokens=1000, salt=None, **spec):
        program = source and Program("python", "main.py", source.encode())
        request = RequestInfo(max_tokens, cache_salt=salt)
        spec = RunSpec(program, json.dumps(arg), "run", **spec)
        return Run(self.engine.context, spec, list(prompt), request)

    def run(self, *runs):
        """Submit them together, and return their results."""
        transcripts = {run: Transcript("run", run.prompt, self.vocabulary) for run in runs}
        ended = threading.Semaphore(0)

        def listen(run):
            transcripts[run].add(run.report())
            if run.done:
                ended.release()
            return False

        self.passes.clear()
        self.engine.submit(dict.fromkeys(runs, listen)).result(TIMEOUT_S)
        assert all(ended.acquire(timeout=TIMEOUT_S) for _ in runs)
        results = [transcript.result("llama") for transcript in transcripts.values()]
        errors = [fork.error for result in results for fork in result.forks if fork.error]
        assert not errors, errors
        return results


@contextlib.contextmanager
def reference(path):
    """A function from tokens to logits, by llama-cpp-python's own class, from an empty cache."""
    model = llama_cpp.Llama(str(path), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False)

    def logits_of(tokens):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        model.reset()
        model.eval(tokens)
        row = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(row, (model.n_vocab(),)).copy()

    with contextlib.closing(model):
        yield logits_of
