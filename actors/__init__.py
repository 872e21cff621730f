"""Evolve populations on Ray."""

from actors.driver import evolve
from actors.ecology_actor import EcologyActor
from actors.launch import cluster

__all__ = ["EcologyActor", "cluster", "evolve"]
