"""The rates that turn a rank's work and traffic into time."""

from typing import NamedTuple


class Rate(NamedTuple):
    """FLOPs a second."""

    forward: float
    backward: float


class Machine(NamedTuple):
    layers: Rate
    towers: Rate
    head: Rate
    least_layer_seconds: float  # for the host to launch one pass over a layer
    in_memory: float  # bytes a second that a rank reads or writes
    # Bytes a second that a rank sends:
    within_node: float
    across_nodes: float
    to_host: float
    # Parameters a second that the optimizer updates:
    updates: float
    updates_on_host: float
    ranks_a_node: int

    def speed(self, span: int) -> float:
        """Returns the bytes a second within a group that spans so many neighbouring ranks."""
        return self.within_node if span <= self.ranks_a_node else self.across_nodes


def h100_cluster(bf16: bool, gpus_per_node: int) -> Machine:
    """Returns round figures for nodes with NVLink, and PCIe 5 and one 400 Gb/s link a GPU. None is measured."""
    rate = Rate(450e12, 450e12) if bf16 else Rate(40e12, 40e12)
    return Machine(
        layers=rate,
        towers=rate,
        head=rate,
        least_layer_seconds=0.5e-3,
        in_memory=2.5e12,
        within_node=300e9,
        across_nodes=40e9,
        to_host=25e9,
        updates=80e9,
        updates_on_host=1e9,
        ranks_a_node=gpus_per_node,
    )
