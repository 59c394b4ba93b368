"""Later model runners tell a `model_state` of each request, and `hooks` takes the factors there."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any


class ModelState:
    """Stands between this release's runner and two of its own methods."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._update_states, runner._update_states = runner._update_states, self._note_requests
        self._build_metadata = runner._build_attention_metadata
        runner._build_attention_metadata = self._show_batch

    def add_request(self, req_index: int | None, new_req_data: Any) -> None:
        """Only `hooks` has anything to keep for a request."""

    def remove_request(self, req_id: str) -> None:
        """A preempted request stays, since this runner is not told of it anew."""

    def prepare_attn(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._build_metadata(*args, **kwargs)

    def _note_requests(self, scheduled: Any) -> Any:
        for req_id in scheduled.finished_req_ids:  # First, since a new request may reuse the id.
            self.remove_request(req_id)
        for request in scheduled.scheduled_new_reqs:
            self.add_request(None, request)
        return self._update_states(scheduled)

    def _show_batch(self, *args: Any, **kwargs: Any) -> Any:
        batch = SimpleNamespace(
            req_ids=self._runner.input_batch.req_ids,
            query_start_loc_np=self._runner.query_start_loc.np,
        )
        return self.prepare_attn(batch, *args, **kwargs)
