"""What has happened since the last logged line, and how fast."""

import dataclasses

from jbert.distributed.hardware import GIB
from jbert.distributed.memory import peak_bytes
from jbert.training.records import Line
from jbert.training.step import StepOutput
from jbert.types import Stats, add_stats, means


@dataclasses.dataclass
class Interval:
    """The steps since the last logged line."""

    flops_per_token: float
    peak_flops: float | None  # of all devices together
    stats: Stats = dataclasses.field(default_factory=dict)
    tokens: int = 0
    seconds: float = 0.0
    seconds_waiting: float = 0.0
    learning_rate: float = 0.0

    def add(self, output: StepOutput) -> None:
        self.learning_rate = float(output.learning_rate)
        self.tokens += int(output.tokens)
        self.stats = add_stats(self.stats, output.stats)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    def line(self) -> Line:
        flops = self.flops_per_token * self.tokens_per_second
        return {
            "loss": float("nan"),
            **means(self.stats),
            "learning_rate": self.learning_rate,
            "tokens_per_second": self.tokens_per_second,
            "teraflops": flops / 1e12,
            **({"mfu": flops / self.peak_flops} if self.peak_flops else {}),
            "peak_memory_gib": peak_bytes() / GIB,
            "input_wait": self.seconds_waiting / self.seconds,
        }
