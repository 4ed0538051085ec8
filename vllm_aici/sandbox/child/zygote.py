"""The process that every run is forked from. It holds the runtimes, and sees no user's program.

Its standard input is a file with a `Setup`, and its standard output is a socket. On that it says
`Ready`, and then receives a pair of descriptors for each guest to make.
"""

import os
import signal
import socket
import time
import traceback
from contextlib import suppress

import msgspec

from vllm_aici.config import Config
from vllm_aici.runtimes import main as runtimes
from vllm_aici.sandbox import timing
from vllm_aici.sandbox.child import guest, heap, modules
from vllm_aici.sandbox.child.warmup import warm_up
from vllm_aici.sandbox.child.worker import Worker
from vllm_aici.sandbox.handshake import OUT_OF_MEMORY, Ready, Setup
from vllm_aici.sandbox.linux import jail, memory, seccomp, syscalls
from vllm_aici.vocabulary import Vocabulary
from vllm_aici.vocabulary.encoders import use_no_threads


def main() -> None:
    # It takes the lowest descriptor, so none that arrives later has the lifeline's number.
    control = socket.socket(fileno=os.dup(1))
    assert control.fileno() == seccomp.LIFELINE_FD
    os.dup2(2, 1)
    os.chdir("/")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or it would pass for a controller's exception
    modules.reset_environment()
    use_no_threads()
    try:
        setup = msgspec.msgpack.decode(os.pread(0, os.fstat(0).st_size, 0), type=Setup)
        layers = jail.usable_layers(setup.config)
        vocabulary = Vocabulary(setup.spec)
        allowed = setup.config.allowed_imports
        archive = modules.for_programs(allowed)
        runtimes.preload(vocabulary)
        archive.install()
        if problem := warm_up(vocabulary):
            print(f"Sandboxes will start slowly; their warm-up failed: {problem}", flush=True)
    except Exception as error:
        cause = str(error) if type(error) is RuntimeError else traceback.format_exc()
        control.send(msgspec.msgpack.encode(Ready(error=cause[-8000:])))
        return
    if jail.SECCOMP in layers:
        seccomp.allow_list(jail.FORK_GRANTS in layers)  # assemble it once for all guests
    names = archive.public_names(allowed)
    heap.settle()
    sizes = syscalls.read_sizes("/proc/self/status")
    control.send(msgspec.msgpack.encode(Ready(layers, names, memory.anonymous(sizes))))

    while True:
        data, fds, _, _ = socket.recv_fds(control, 1, 2)
        if not data:
            os._exit(0)
        # If the fork fails, the host sees the guest's sockets close.
        with suppress(OSError):
            if len(fds) == 2 and syscalls.fork_sibling():
                control.detach()
                _live(setup.config, layers, sizes, vocabulary, fds)
        for fd in fds:
            os.close(fd)


def _live(
    config: Config, layers: list[str], sizes: dict[str, int], vocabulary: Vocabulary, fds: list[int]
) -> None:
    try:
        channel = guest.enter_jail(config, layers, sizes, *fds)
        if channel.is_to_share():
            Worker(channel, vocabulary).serve()
        else:
            runtimes.serve(channel, vocabulary)
            time.sleep(timing.HANG_UP_S)  # until it is killed: ending would hold up its siblings
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    finally:
        os._exit(1)
