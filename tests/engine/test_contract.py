"""How the plugin attaches to vLLM, and what it refuses. `test_internals.py` has the names."""

import copy
import ctypes
import importlib.metadata
import logging
import pickle
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.rocm_attn import RocmAttentionBackend
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.worker_base import WorkerBase

from tests.engine.scripted.engine import model_folder
from tests.engine.serving import MODEL
from vllm_aici.backends.vllm import hooks
from vllm_aici.backends.vllm.api_server import frontend
from vllm_aici.backends.vllm.engine.carriers import TRUNCATION_KEY
from vllm_aici.backends.vllm.support import check_modes, check_request
from vllm_aici.plugin import UNTESTED_VARIABLE, check_vllm_version
from vllm_aici.protocol import Sampling


def engine_config(plugin=True, **options):
    additional = {"aici": {}} if plugin else {}
    options.setdefault("tokenizer", MODEL)
    args = EngineArgs(model_folder().name, dtype="float32", additional_config=additional, **options)
    return args.create_engine_config()


@pytest.fixture(scope="module")
def config():
    return engine_config()


@pytest.mark.parametrize("other", ["0.34.0", "0.37.0", "0.36.1.dev7+gabc", "0.36.1rc1"])
def test_another_version_is_refused_only_if_the_plugin_is_asked_for(config, monkeypatch, other):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: other if name == "vllm" else version(name)
    )
    monkeypatch.delenv(UNTESTED_VARIABLE, raising=False)
    assert "aici" not in engine_config(plugin=False).additional_config
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.35\.x or 0\.36\.x") as refusal:
        engine_config()
    assert other in str(refusal.value)
    monkeypatch.setenv(UNTESTED_VARIABLE, "1")
    assert check_vllm_version() == other


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"skip_tokenizer_init": True}, "--skip-tokenizer-init"),
        ({"runner": "pooling"}, "a model that does not generate text"),
    ],
)
def test_engine_arguments_are_refused_by_name(options, name):
    engine_config(plugin=False, **options)
    with pytest.raises(ValueError, match=f"aici plugin does not support {name}"):
        engine_config(**options)


def test_the_rust_front_end_is_refused(config, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(ValueError, match="does not support the Rust front end"):
        check_modes(config)


def transfer(connector, role="kv_both", **extra):
    return KVTransferConfig(kv_connector=connector, kv_role=role, kv_connector_extra_config=extra)


def several(*names):
    children = [{"kv_connector": name, "kv_role": "kv_both"} for name in names]
    return transfer("MultiConnector", connectors=children)


def test_offloading_transfer_and_pipelines_are_accepted(config):
    assert engine_config(kv_offloading_size=1).kv_transfer_config
    config = copy.copy(config)
    vars(config)["kv_transfer_config"] = several("OffloadingConnector", "NixlConnector")
    vars(config)["parallel_config"] = parallel = copy.copy(config.parallel_config)
    vars(parallel)["pipeline_parallel_size"] = 2
    check_modes(config)


def test_a_decode_server_needs_the_prefix_cache(config):
    config = copy.copy(config)
    vars(config)["cache_config"] = cache = copy.copy(config.cache_config)
    vars(cache)["enable_prefix_caching"] = False
    vars(config)["kv_transfer_config"] = transfer("NixlConnector", "kv_producer")
    check_modes(config)
    vars(config)["kv_transfer_config"] = transfer("NixlConnector", "kv_consumer")
    with pytest.raises(ValueError, match="does not support --no-enable-prefix-caching with Nixl"):
        check_modes(config)


def test_an_unsupported_tokenizer_is_refused_with_the_configuration(tmp_path):
    model = Tokenizer(models.WordPiece({"?": 0, "a": 1}, unk_token="?"))
    model.decoder = decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=model, eos_token="?").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizers with the decoder WordPiece"):
        engine_config(tokenizer=str(tmp_path))


def test_our_options_stay_out_of_the_compile_cache_key(config):
    ours = copy.copy(config)
    ours.additional_config = copy.copy(config.additional_config)
    ours.additional_config.update(aici={"max_forks": 3}, aici_chat_template="x")
    assert ours.compile_factors() == config.compile_factors()
    ours.additional_config["other"] = 1
    assert pickle.loads(pickle.dumps(ours)).compile_factors()["additional"] == {"other": 1}


# Set on a finished configuration, since most need hardware or a model that a test does not have.
@pytest.mark.parametrize(
    ("part", "values", "name"),
    [
        ("model_config", {"is_encoder_decoder": True}, "an encoder-decoder"),
        ("model_config", {"is_diffusion": True}, "a diffusion model"),
        ("model_config", {"return_sampling_mask": True}, "--return-sampling-mask"),
        ("parallel_config", {"decode_context_parallel_size": 2}, "--decode-context"),
        ("parallel_config", {"prefill_context_parallel_size": 2}, "--prefill-context"),
        ("parallel_config", {"enable_batch_sharded_sampling": True}, "--enable-batch-sharded"),
        ("aux_output_config", {"enable_return_routed_experts": True}, "--aux-output-config"),
        (None, {"kv_transfer_config": transfer("LMCacheConnectorV1", "kv_producer")}, "the KV"),
        (None, {"kv_transfer_config": several("NixlConnector", "Mine")}, "the KV connector Mine"),
        (None, {"ec_transfer_config": object()}, "--ec-transfer-config"),
        (
            "scheduler_config",
            {"enable_chunked_prefill": False, "max_num_batched_tokens": 8},
            "--no-enable-chunked-prefill",
        ),
    ],
)
def test_a_mode_is_refused_by_name(config, part, values, name):
    check_modes(config)
    changed = config = copy.copy(config)
    if part:
        vars(config)[part] = changed = copy.copy(getattr(config, part))
    vars(changed).update(values)
    with pytest.raises(ValueError, match=f"does not support {name}"):
        check_modes(config)


@pytest.mark.parametrize(
    ("params", "fields", "name"),
    [
        ({"logprob_token_ids": [1]}, {}, "logprob_token_ids"),
        ({"extra_args": {"kv_transfer_params": {"mrope_position_delta": -3}}}, {}, "images that"),
        ({}, {"prompt_embeds": object()}, "prompt embeddings"),
        ({}, {"mm_features": [SimpleNamespace(data={"address": 0})]}, "images .* shm"),
        ({}, {"resumable": True}, "streaming input"),
    ],
)
def test_a_request_feature_is_refused_by_name(params, fields, name):
    def request(params, fields):
        fields = {"prompt_embeds": None, "mm_features": None, "resumable": False, **fields}
        params = SamplingParams(**{"extra_args": {}, **params})
        return SimpleNamespace(sampling_params=params, **fields)

    check_request(request({}, {}))
    with pytest.raises(VLLMValidationError, match=f"combined with {name}"):
        check_request(request(params, fields))


@pytest.mark.parametrize("plugin", [False, True])
def test_without_the_flag_the_scheduler_is_vllms_own(plugin):
    config, core = engine_config(plugin), mock.Mock()
    hooks._initialize_kv_caches(mock.Mock(), core, config)
    is_theirs = config.scheduler_config.get_scheduler_cls() in (Scheduler, AsyncScheduler)
    assert is_theirs != plugin and core.collective_rpc.called == plugin


def test_memory_for_logit_programs_is_held_while_vllm_sizes_the_kv_cache():
    config, worker = engine_config(), SimpleNamespace(model_runner=SimpleNamespace(device="meta"))

    def rpc(name, args=()):
        if name == "aici_hold_memory":
            WorkerBase.aici_hold_memory(worker, *args)

    core = mock.Mock(collective_rpc=rpc)
    held = hooks._initialize_kv_caches(lambda *_: worker.aici_held.nbytes, core, config)
    assert (held, worker.aici_held.nbytes) == (512 << 20, 0)


def test_without_the_flag_the_routes_are_vllms_own(config, tmp_path):
    def paths(*flags):
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(list(flags))
        return set(build_app(args, ("generate",), config.model_config).openapi()["paths"])

    theirs, all_paths = paths(), paths("--plugin", "aici", "--aici-store", str(tmp_path))
    assert "/v1/completions" in theirs and theirs < all_paths
    assert {"/v1/run", "/v1/controllers/info"} <= all_paths - theirs
    assert not [path for path in theirs if "aici" in path or "controllers" in path]


def test_our_warnings_outlast_a_quiet_root_logger(config, monkeypatch):
    """vLLM's server leaves it so, and an engine that is forked from the server inherits that."""
    monkeypatch.setattr(logging.root, "level", logging.ERROR)
    assert logging.getLogger("vllm_aici.host.supervisor").getEffectiveLevel() <= logging.WARNING


def test_an_offline_greedy_request_keeps_its_truncation_for_its_controller():
    frontend._install()
    named = {"controller": "json"}
    params = SamplingParams(temperature=0, top_k=3, top_p=0.5, extra_args=named).clone()
    kept = msgspec.msgpack.decode(params.extra_args[TRUNCATION_KEY], type=Sampling)
    assert (kept.top_k, kept.top_p, named) == (3, 0.5, {"controller": "json"})
    assert SamplingParams(temperature=0, top_k=3).extra_args is None


@pytest.mark.parametrize("kind", [TranscriptionRequest, TranslationRequest])
def test_beam_search_over_audio_is_refused_by_name(kind):
    frontend._install()
    assert kind.model_construct().to_beam_search_params(9)
    with pytest.raises(VLLMValidationError, match="beam search"):
        kind.model_construct(vllm_xargs={"controller": "json"}).to_beam_search_params(9)


@pytest.mark.parametrize(
    "arguments",
    [
        "MODEL --served-model-name a b --block-size 64",
        "--served-model-name a b --model MODEL --block-size 64",
        "MODEL --config FILE --block-size 64",
        "--config FILE --block-size 64",
    ],
)
def test_the_images_entry_point_takes_what_vllm_serve_takes(arguments, tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "serve.yaml").write_text("model: MODEL\nserved-model-name: [a, b]\n")
    script = Path(__file__).parents[2] / "docker/serve.sh"
    command = [script, *arguments.replace("FILE", str(tmp_path / "serve.yaml")).split()]
    env = {"PATH": str(tmp_path), "SERVE_FLAGS": "--block-size=32 --enforce-eager"}
    given = subprocess.check_output(command, env=env, text=True, timeout=60).splitlines()
    parser = FlexibleArgumentParser()
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    args = parser.parse_args(given)
    assert (args.model_tag or args.model, args.served_model_name) == ("MODEL", ["a", "b"])
    assert (args.block_size, args.enforce_eager, "aici" in args.additional_config) == (64, 1, 1)


@pytest.mark.parametrize("layout", KVCacheLayout)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_pins_last_block_is_copied_whole_in_every_layout(config, layout, as_on_a_gpu):
    """ROCm's default is LHBNC, where a block's keys and its values lie far apart."""
    spec = kv.AttentionSpec(block_size=4, num_kv_heads=3, head_size=8, dtype=torch.float32)
    layer = FullAttentionManager.layer_config(RocmAttentionBackend.customize_spec(spec))
    group = kv.KVCacheGroup.from_layers({"first": layer, "second": layer})
    cache_config = type(config.cache_config)
    with mock.patch.object(cache_config, "get_resolved_kv_cache_layout", return_value=layout):
        planned = get_kv_cache_config_from_groups(config, [group], 5)
    caches = list(worker_utils.allocate_kv_cache(planned, torch.device("cpu"), layout).values())
    expected = [cache.normal_().clone()[[0, 1, 2, 1, 4]] for cache in caches]
    if as_on_a_gpu:  # there a kernel moves these ranges of bytes
        for cache in caches:
            runs = worker_utils._block_copy_runs(cache, np.array([[1], [3]]))
            for source, target, size in runs.T.tolist():
                ctypes.memmove(target, source, size)
    else:
        worker_utils.copy_kv_cache_blocks_inplace(caches, 5, [(1, 3)])
    assert len(caches) == 2 and all(map(torch.equal, caches, expected))
