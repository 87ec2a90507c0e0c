"""The worker's half of KV offloading, for `LabelWorker`: copies of labels that take several steps."""

import random

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

NOTHING = ("nothing", 0)


class LabelCopies:
    """A copy reads and writes as late as it may, so a missing fence or an early read meets a wrong label."""

    def __init__(self, worker, most_steps, failure_rate=0):
        self.worker, self.most_steps, self.failure_rate = worker, most_steps, failure_rate
        self.random = random.Random(0)
        self.host = {}
        self.loads, self.stores = {}, {}
        self.done = OffloadingWorkerMetadata()
        self.num_fenced = self.num_failed = 0

    def before_step(self, meta):
        self.stores.update({job_id: (job, self._delay()) for job_id, job in meta.store_jobs.items()})
        for job_id in meta.jobs_to_flush & self.stores.keys():
            self.num_fenced += 1
            self._store(job_id)
        for job_id, job in meta.load_jobs.items():
            self.loads[job_id] = job, self._delay()
            for block in job.dst_spec.block_ids:
                self.worker.slots.update(dict.fromkeys(self._slots(block), NOTHING))

    def after_step(self):
        output = KVConnectorOutput(finished_recving=set(), failed_recving=set())
        for job_id in self._due(self.stores):
            self._store(job_id)
        for job_id in self._due(self.loads):
            job, _ = self.loads.pop(job_id)
            output.finished_recving.add(job.req_id)
            has_failed = self.random.random() < self.failure_rate
            self.done.mark_completed(job_id, success=not has_failed)
            if has_failed:
                self.num_failed += 1
                output.failed_recving.add(job.req_id)
                continue
            for chunk, block in zip(job.src_spec.chunk_ids, job.dst_spec.block_ids, strict=True):
                self.worker.slots.update(zip(self._slots(block), self.host[chunk], strict=True))
        output.kv_connector_worker_meta, self.done = self.done, OffloadingWorkerMetadata()
        return output

    def _store(self, job_id):
        job, _ = self.stores.pop(job_id)
        for block, chunk in zip(job.src_spec.block_ids, job.dst_spec.chunk_ids, strict=True):
            self.host[chunk] = [self.worker.slots[slot] for slot in self._slots(block)]
        self.done.mark_completed(job_id)

    def _delay(self):
        return self.random.randint(1, self.most_steps)

    def _due(self, jobs):
        jobs.update({job_id: (job, steps - 1) for job_id, (job, steps) in jobs.items()})
        return [job_id for job_id, (_, steps) in jobs.items() if not steps]

    def _slots(self, block):
        return range(block * self.worker.block_size, (block + 1) * self.worker.block_size)
