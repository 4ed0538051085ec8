"""What a controller imports: `import pyaici.server as aici`.

It can be imported anywhere, and called only inside a run.
"""

from pyaici.server.branches import Branch, MidProcessResult, Splice
from pyaici.server.constraints import (
    CfgConstraint,
    ChooseConstraint,
    Constraint,
    DynamicLexer,
    JsonConstraint,
    LarkConstraint,
    OneOfConstraint,
    RegexConstraint,
    SubStrConstraint,
)
from pyaici.server.driver import AiciAsync, AiciCallbacks, register, start, test
from pyaici.server.forks import (
    SeqId,
    cancel,
    cancel_others,
    fork,
    gather,
    running_sequences,
    self_seq_id,
    wait_forks,
)
from pyaici.server.gen import gen_text, gen_tokens
from pyaici.server.labels import Label, backtrack, commit, heal
from pyaici.server.leases import byte_pattern, sample_until, tokens_completing
from pyaici.server.request import (
    Request,
    ask,
    backtrack_supported,
    fork_supported,
    get_arg,
    get_config,
    get_request,
    set_result,
)
from pyaici.server.sampling import dropped_mass, score, set_sampling, top_logprobs, track
from pyaici.server.session import is_server_side
from pyaici.server.steps import ConstrainedToken, FixedTokens, GetPrompt, NextToken, Noop, StopToken
from pyaici.server.stops import Stop, last_stop
from pyaici.server.tokens import (
    Token,
    TokenSet,
    all_tokens,
    chat,
    detokenize,
    eos_token,
    eos_tokens,
    get_prompt_len,
    get_tokens,
    is_canonical,
    special_token,
    token_repr,
    tokenize,
    tokens_repr,
)
from pyaici.server.variables import append_var, check_var, check_vars, get_var, set_var, wait_vars

#: At 1 or above, the logs show what is forced, removed and generated. Assign 0 to silence that.
log_level = 1

__all__ = [
    "AiciAsync",
    "AiciCallbacks",
    "Branch",
    "CfgConstraint",
    "ChooseConstraint",
    "ConstrainedToken",
    "Constraint",
    "DynamicLexer",
    "FixedTokens",
    "GetPrompt",
    "JsonConstraint",
    "Label",
    "LarkConstraint",
    "MidProcessResult",
    "NextToken",
    "Noop",
    "OneOfConstraint",
    "RegexConstraint",
    "Request",
    "SeqId",
    "Splice",
    "Stop",
    "StopToken",
    "SubStrConstraint",
    "Token",
    "TokenSet",
    "all_tokens",
    "append_var",
    "ask",
    "backtrack",
    "backtrack_supported",
    "byte_pattern",
    "cancel",
    "cancel_others",
    "chat",
    "check_var",
    "check_vars",
    "commit",
    "detokenize",
    "dropped_mass",
    "eos_token",
    "eos_tokens",
    "fork",
    "fork_supported",
    "gather",
    "gen_text",
    "gen_tokens",
    "get_arg",
    "get_config",
    "get_prompt_len",
    "get_request",
    "get_tokens",
    "get_var",
    "heal",
    "is_canonical",
    "is_server_side",
    "last_stop",
    "log_level",
    "register",
    "running_sequences",
    "sample_until",
    "score",
    "self_seq_id",
    "set_result",
    "set_sampling",
    "set_var",
    "special_token",
    "start",
    "test",
    "token_repr",
    "tokenize",
    "tokens_completing",
    "tokens_repr",
    "top_logprobs",
    "track",
    "wait_forks",
    "wait_vars",
]
