"""What a guest (one sequence's sandboxed process) and its host say to each other.

The host opens with `Start`. From then on the guest leads. A `Notice` gets no reply; a `Call`
gets exactly one, and the guest sends nothing until it has it. Any call may be `Refused`.

A mask has one bit for each of the model's logits, padded to whole 32-bit words: bit `t % 8` of
byte `t // 8` allows token `t`. Fields named `json` hold encoded JSON.

A guest is not trusted. Decoding checks the types and ranges written here, and `core` checks
whatever depends on the run.
"""

from vllm_aici.protocol.base import *  # noqa: F403
from vllm_aici.protocol.guest import *  # noqa: F403
from vllm_aici.protocol.host import *  # noqa: F403
from vllm_aici.protocol.request import *  # noqa: F403
from vllm_aici.protocol.sampling import *  # noqa: F403
