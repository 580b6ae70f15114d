"""`Affinity` as a policy of Ray Serve's router, which runs in the server's process."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from skipstone.cluster.affinity import Affinity
from skipstone.cluster.order import Order


class PrefixRouter(RequestRouter):
    # Ray's 0.1 s would pass over a replica for being busy, and its cache with it.
    queue_len_response_deadline_s = 2.0

    def initialize_state(self, **options: Any) -> None:
        self._affinity = Affinity[ReplicaID](options["cache_tokens"])

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # If none of them takes it.
        order = next(iter(pending_request.args), None)
        if not isinstance(order, Order):
            return [candidate_replicas]
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        return [[replicas[key]] for key in self._affinity.rank(list(replicas), order)]
