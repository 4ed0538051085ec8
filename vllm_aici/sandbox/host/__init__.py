"""The near side of the jail: pools of guests, and of the workers that they share.

Importing this package loads nothing that is specific to Linux.
"""

from collections.abc import Callable

from vllm_aici.config import Config, flag
from vllm_aici.sandbox import launch
from vllm_aici.sandbox.base import Pool
from vllm_aici.sandbox.host.portable import PortablePool
from vllm_aici.sandbox.host.replay import ReplayPool
from vllm_aici.vocabulary import TokenizerSpec


def open_pool(spec: TokenizerSpec, config: Config, wake: Callable[[], None]) -> Pool:
    """Start the zygote, or raise `RuntimeError` if controllers cannot be jailed.

    `wake` is called from another thread when a guest has been killed.
    """
    from vllm_aici.sandbox.host.pool import JailedPool
    from vllm_aici.sandbox.host.shared import SharedPool
    from vllm_aici.sandbox.linux import jail

    pool = JailedPool(spec, config, wake)
    # A filter that cannot ask the host about a fork denies them all.
    private = pool if jail.FORK_GRANTS in pool.layers else ReplayPool(pool)
    return SharedPool(pool, private, config) if config.shared_workers else private


def open_portable_pool(spec: TokenizerSpec, config: Config) -> Pool:
    """A pool with no jail, for testing one's own controllers on any system."""
    return ReplayPool(PortablePool(spec, config))


def open_pool_for_server(spec: TokenizerSpec, config: Config, wake: Callable[[], None]) -> Pool:
    if launch.has_jail():
        return open_pool(spec, config, wake)
    if not config.unsafe_no_sandbox:
        raise RuntimeError(
            "controllers can be jailed only on Linux. On this system, anyone who can reach the "
            "server could run any code as you, and read your files. If you trust every client, "
            f"pass {flag('unsafe_no_sandbox')}"
        )
    return open_portable_pool(spec, config)
