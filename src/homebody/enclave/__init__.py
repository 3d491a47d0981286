"""The attested workload: make a round's key, then open, check, sum and add noise."""

from homebody.enclave.hardware import SnpPlatform
from homebody.enclave.platform import SimulatedPlatform
from homebody.enclave.workload import Enclave

__all__ = ["Enclave", "SimulatedPlatform", "SnpPlatform"]
