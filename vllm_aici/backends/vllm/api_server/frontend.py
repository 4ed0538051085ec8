"""In the API process, or an offline caller's: turns requests into carriers and reads them back."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor

from vllm_aici.api.auth import current_caller, require_key
from vllm_aici.api.exchange import current_exchange
from vllm_aici.backends.vllm.api_server import conversions, errors, outcomes, overload
from vllm_aici.backends.vllm.api_server.conversions import PREDICTION_KEY
from vllm_aici.backends.vllm.api_server.errors import RunError, to_exception
from vllm_aici.backends.vllm.api_server.options import check_sampling, format_of, reply_options
from vllm_aici.backends.vllm.engine.carriers import (
    ERROR_CODE,
    EXEMPT_KEY,
    METRICS_KEY,
    OUTCOME_KEY,
    REPORT_KEY,
    SPEC_KEY,
)
from vllm_aici.backends.vllm.support import check_request
from vllm_aici.backends.vllm.transfer import as_prefill_leg, is_prefill_leg
from vllm_aici.config import Config
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry, stacks
from vllm_aici.registry.presets import Presets
from vllm_aici.wrapping import wrap

_OURS = *stacks.FIELDS, PREDICTION_KEY  # the keys of `extra_args` that ask for a run
# By run id, who takes the encoded reports of a `/v1/run` request.
report_readers: dict[str, Callable[[bytes], None]] = {}
metrics_readers: list[Callable[[int, dict[str, int], dict[str, int]], None]] = []


class Frontend:
    def __init__(
        self, config: Config, vllm_config: Any, process_inputs: Callable[..., EngineCoreRequest]
    ) -> None:
        self.registry = Registry(config)
        self.registry.install_folder()
        self.stacks = stacks.Stacks(self.registry)
        self.presets = conversions.presets = Presets(self.registry)
        self.is_served = self.needs_key = False  # offline and in `run-batch` there is no server
        self._vllm_config = vllm_config
        self._process_inputs = process_inputs
        _install()

    def serve(self, presets: Presets, needs_key: bool) -> None:
        """A server brings the presets that it keeps up to date."""
        self.presets = conversions.presets = presets
        self.is_served, self.needs_key = True, needs_key

    def process_inputs(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> EngineCoreRequest:
        def process(params: Any) -> EngineCoreRequest:
            return self._process_inputs(request_id, prompt, params, *args, **kwargs)

        extra = getattr(params, "extra_args", None) or {}
        exchange = current_exchange.get()
        preset = (exchange.assignment if exchange else self.presets.table.assign()).enforced
        if preset and not preset.entries and not getattr(params, "structured_outputs", None):
            preset = None  # an empty preset is there to give drafts to replies that have a format
        is_new = isinstance(params, SamplingParams) and not _has_spec(params)
        asks_for_run = any(key in extra for key in _OURS)
        if is_new and (preset or asks_for_run):
            self._check_key()  # first, or a refusal would tell a stranger which tags exist
            if is_prefill_leg(params, self._vllm_config):
                return process(as_prefill_leg(params))
            try:
                request = self._make_carrier(request_id, params, preset, process)
            except (Refusal, VLLMValidationError) as error:
                if preset and not (preset.entries or asks_for_run):
                    return process(params)  # it loses only its drafts, and vLLM is its judge
                if not isinstance(error, Refusal):
                    raise
                overload.record_refusal(error)
                raise to_exception(error) from None
        else:
            request = process(params)
            if _has_spec(request.params):
                self._check_key()
                check_request(request)
        if _has_spec(request.params):
            check_sampling(request.params)
        return request

    def _make_carrier(
        self,
        request_id: str,
        params: SamplingParams,
        preset: stacks.Preset | None,
        process: Callable[[SamplingParams], EngineCoreRequest],
    ) -> EngineCoreRequest:
        extra = params.extra_args or {}
        resolved = self.stacks.resolve(stacks.parse(extra), preset, current_caller.get())
        params = copy.copy(params)  # they are the caller's
        params.extra_args = {key: value for key, value in extra.items() if key not in _OURS}
        prediction = text if type(text := extra.get(PREDICTION_KEY)) is bytes else b""
        if not (resolved.entries or preset or prediction):
            return process(params)
        overload.count_runs(params.n, self.registry.config)
        # vLLM's own matcher could not follow a backtrack, and its checks rewrite the grammar.
        structured, params.structured_outputs = params.structured_outputs, None
        reply_format = structured and format_of(structured, self._vllm_config)
        request = process(params)
        check_request(request)
        options = reply_options(request.params, reply_format, self._vllm_config)
        outcomes.expect(request)
        spec = msgspec.structs.replace(
            resolved.spec(options, prediction),
            reply=True,
            patient=not (self.is_served and resolved.entries),  # stock would queue it too
            top_logprobs=options.logprobs,
            request_id=request_id,
        )
        if exchange := current_exchange.get():
            exchange.spec = spec
        request.params.extra_args[SPEC_KEY] = msgspec.msgpack.encode(spec)
        return request

    def _check_key(self) -> None:
        """Every controller comes by here, whichever route it took."""
        try:
            if self.needs_key:
                require_key()
        except Refusal as refusal:
            overload.record_refusal(refusal)
            raise to_exception(refusal) from None


def _has_spec(params: Any) -> bool:
    return type((getattr(params, "extra_args", None) or {}).get(SPEC_KEY)) is bytes


@functools.cache
def _install() -> None:
    # vLLM merges outputs for a slow reader and loses `kv_transfer_params`, so read them first.
    wrap(OutputProcessor, "process_outputs", _process_outputs)
    conversions.install()
    errors.install()
    outcomes.install()


def _process_outputs(
    process: Any, self: Any, outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
) -> Any:
    for output in outputs:
        if (output.kv_transfer_params or output.error) and not _take_ours(self, output):
            # vLLM skips it. It must stay in the list, where log probabilities go by position.
            output.request_id = ""
    return process(self, outputs, *args, **kwargs)


def _take_ours(processor: OutputProcessor, output: EngineCoreOutput) -> bool:
    """Take what is ours out of `output`. Return whether anything is left for vLLM."""
    if output.error and output.error.code.startswith(ERROR_CODE):
        output.error = RunError(output.error.code, output.error.message)
    params = output.kv_transfer_params or {}
    if METRICS_KEY in params:
        for reader in metrics_readers:
            reader(*params[METRICS_KEY])
        return False
    state = processor.request_states.get(output.request_id)
    if EXEMPT_KEY in params:
        if state:
            # vLLM's detokenizer looks for stop strings only past this many tokens.
            state.detokenizer.min_tokens = max(state.detokenizer.min_tokens, params[EXEMPT_KEY])
        output.kv_transfer_params = None
    if OUTCOME_KEY in params:
        outcomes.deliver(state, *params[OUTCOME_KEY])
        output.kv_transfer_params = None
    if REPORT_KEY in params:
        run_id, report = params[REPORT_KEY]
        output.kv_transfer_params = None
        if take_report := report_readers.get(run_id):
            take_report(report)
        return bool(output.new_token_ids) or output.finished
    return True
