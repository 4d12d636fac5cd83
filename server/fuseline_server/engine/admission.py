"""The bound on accepted work, in calls and in bytes. Used on the event loop only."""

from fuseline_server.engine.jobs import Job
from fuseline_server.errors import LimitExceeded, Overloaded

# What a reply's versions, shapes and times may add to its tensors.
_REPLY_OVERHEAD = 1024


class Admission:
    def __init__(self, max_bytes: int, max_calls: int, max_message_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.max_calls = max_calls
        self._max_message_bytes = max_message_bytes
        self.bytes = 0
        self.jobs: set[Job] = set()

    def admit(self, job: Job, max_output_bytes: int) -> None:
        plan, rows = job.plan, job.rows
        # Shared memory has its own quota. Like intermediates, it costs the server a batch at a time.
        held, passing = 0, plan.inner_row_bytes
        if job.input_shared:
            passing += plan.input_row_bytes
        else:
            held += rows * plan.input_row_bytes
        if job.out is None:
            output_bytes = rows * plan.output_row_bytes
            limit = max_output_bytes or self._max_message_bytes - _REPLY_OVERHEAD
            if output_bytes > limit:
                raise LimitExceeded(
                    f"the output would take {output_bytes} bytes, but a reply holds at most {limit} "
                    f"(--max-message-bytes){_advice(rows)}"
                )
            held += output_bytes
        else:
            passing += plan.output_row_bytes
        if held > self.max_bytes:
            raise LimitExceeded(
                f"the call's input and output take {held} bytes, but the whole queue holds "
                f"{self.max_bytes} (--max-queue-bytes){_advice(rows)}"
            )

        charge = min(held + min(rows, plan.batch_rows) * passing, self.max_bytes)
        self.check_room(charge)
        job.charge = charge
        self.bytes += charge
        self.jobs.add(job)

    def check_room(self, size: int) -> None:
        if len(self.jobs) >= self.max_calls:
            raise Overloaded(f"the queue is full: it holds {self.max_calls} calls (--max-queue-calls)")
        if self.bytes + size > self.max_bytes:
            raise Overloaded(
                f"the queue is full: {self.bytes} of its {self.max_bytes} bytes are taken (--max-queue-bytes)"
            )

    def release(self, job: Job) -> None:
        self.jobs.remove(job)
        self.bytes -= job.charge

    def hold(self, size: int) -> None:
        """Count memory that already exists, such as a reply that its caller is slow to read."""
        self.bytes += size

    def unhold(self, size: int) -> None:
        self.bytes -= size


def _advice(rows: int) -> str:
    return "; send fewer rows in one call" if rows > 1 else ", which is too little for one row of this layer"
