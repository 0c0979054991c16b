"""Runs each node's script, always the one that is furthest behind."""

from math import inf

from greenlet import greenlet

from tests.virtual_time import time_of


def run_together(scripts):
    """`scripts` has a function for each node."""
    running = {node: greenlet(script) for node, script in scripts.items()}
    try:
        while running:
            node = min(running, key=lambda each: each.elapsed)
            node.others_elapsed = min((other.elapsed for other in running if other is not node), default=inf)
            with time_of(node.clock):
                running[node].switch()
            if running[node].dead:
                del running[node]
    finally:
        for node in scripts:
            node.close()
