"""A rollout is one trace. The demo's parts share a process, and still talk only over sockets."""

import os
import subprocess
from collections import Counter

from conftest import BINARY
from spans import Receiver


def test_a_rollout_is_one_trace_across_operator_sidecars_and_servers():
    receiver = Receiver()
    env = receiver.env | {"OTEL_BSP_MAX_QUEUE_SIZE": "1000000"}
    subprocess.run([BINARY, "demo"], env=os.environ | env, check=True)
    receiver.stop()

    rollouts = [span for span in receiver.spans if span.name == "rollout"]
    assert len(rollouts) == 2
    last = max(rollouts, key=lambda span: span.start_time_unix_nano)
    spans = {span.span_id: span for span in receiver.spans if span.trace_id == last.trace_id}

    def path(span):
        name = span.name.removeprefix("/recogem.control.v1.")
        return f"{path(spans[span.parent_span_id])} > {name}" if span.parent_span_id else name

    paths = Counter(path(span) for span in spans.values())
    for work in ["pull and stage > Runtime/Stage", "switch > Runtime/Switch"]:
        assert paths[f"rollout > Sidecar/Direct > {work}"] == 3, paths
    assert not any("TakeCounts" in span.name for span in receiver.spans)
