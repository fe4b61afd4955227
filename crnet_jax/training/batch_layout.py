"""How a step's batch is divided among hosts, devices and micro-batches."""

from dataclasses import dataclass

from crnet_jax.errors import InputError, check_input
from crnet_jax.runtime import round_up_to_multiple


@dataclass(frozen=True)
class BatchLayout:
    """The division of one step's batch. The field names are keys of `--dry-run --json`."""

    batch_size: int
    """The number of samples over all devices and micro-batches."""
    hosts: int
    devices: int
    """The number of devices over all hosts."""
    micro_batches: int = 1

    @property
    def host_batch_size(self) -> int:
        """The number of samples that one host loads per step."""
        return self.batch_size // self.hosts

    @property
    def device_batch_size(self) -> int:
        """The number of samples in one forward pass on one device."""
        return self.batch_size // (self.devices * self.micro_batches)

    def check_divisibility(self, is_batch_size_fixed: bool = False) -> None:
        """Check that the devices divide evenly among the hosts, and the batch among the devices.

        Args:
            is_batch_size_fixed: whether the run is resumed, so that its batch size cannot change.

        Raises:
            InputError: with settings that would divide evenly.
        """
        check_input(
            self.devices % self.hosts == 0,
            f"device_count={self.devices} is not divisible by host_count={self.hosts}",
        )
        shard_count = self.devices * self.micro_batches
        if self.batch_size % shard_count == 0:
            return
        if self.batch_size % self.devices:
            cause = f"batch_size={self.batch_size} is not divisible by device_count={self.devices}"
            alternative = f"{_format_divisors(self.batch_size)} devices"
        else:
            per_device_size = self.batch_size // self.devices
            cause = (
                f"the per-device batch size {per_device_size} (batch_size={self.batch_size}, "
                f"device_count={self.devices}) is not divisible by accumulate={self.micro_batches}"
            )
            alternative = f"--accumulate {_format_divisors(per_device_size)}"
        if is_batch_size_fixed:
            raise InputError(f"{cause}, and a resumed run keeps its batch size; use {alternative}")
        next_batch_size = round_up_to_multiple(self.batch_size, shard_count)
        raise InputError(f"{cause}; use --batch-size {next_batch_size}, or {alternative}")

    def get_memory_hint(self) -> str:
        """Return a message with the flags that reduce device memory at the same batch size."""
        divisors = _list_divisors(self.batch_size // self.devices)
        larger_counts = [count for count in divisors if count > self.micro_batches]
        flags = f"--accumulate {larger_counts[0]} or --remat" if larger_counts else "--remat"
        return f"{flags} needs less memory at the same batch size; --dry-run estimates how much"

    def __str__(self) -> str:
        return (
            f"{self.batch_size} samples per step = {self.hosts} hosts x "
            f"{self.devices // self.hosts} devices x {self.micro_batches} micro-batches x "
            f"{self.device_batch_size} samples"
        )


def _list_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _format_divisors(number: int) -> str:
    """Return the divisors of `number` as text, such as `1, 2 or 4`."""
    *smaller, largest = map(str, _list_divisors(number))
    return f"{', '.join(smaller)} or {largest}" if smaller else largest
