"""Stands in for the worker's half of `OffloadingConnector`, which needs CUDA."""

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput


class ScriptedOffloading:
    def __init__(self, slots, block_size):
        self.loaded_blocks = 0
        self._device, self._host = slots, {}
        self._block_size = block_size
        self._stores = {}

    def before_pass(self, metadata):
        """As in vLLM, a store starts one step after it is asked for, unless it is flushed."""
        flushed = (metadata.jobs_to_flush or set()) & metadata.store_jobs.keys()
        stores = self._stores | {i: metadata.store_jobs[i] for i in flushed}
        self._stores = {i: job for i, job in metadata.store_jobs.items() if i not in flushed}
        for job in stores.values():
            self._move(job, self._device, self._host)
        for job in metadata.load_jobs.values():
            self._move(job, self._host, self._device)
            self.loaded_blocks += len(job.dst_spec.block_ids)
        return KVConnectorOutput(
            finished_recving={job.req_id for job in metadata.load_jobs.values() if not job.sync},
            kv_connector_worker_meta=OffloadingWorkerMetadata(
                dict.fromkeys([*stores, *metadata.load_jobs], 1)
            ),
        )

    def _move(self, job, source, target):
        for old, new in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
            for offset in range(self._block_size):
                target[int(new), offset] = source.get((int(old), offset))
