"""The cost model of the backends whose times have been fitted."""

from typing import NamedTuple

from .protocol import Problem


class Costs(NamedTuple):
    """The time of forward plus backward for each unit of work, in picoseconds. Only ratios within a row matter."""

    # The moments form. Its contraction takes the cheaper of two ways.
    covariance: float  # batch × pixels × channels²
    packing: float  # batch × channels²
    through_s: float  # batch × width × channels²
    through_k: float  # batch × width × channels²
    building_k: float  # width × channels²
    # The streamed form. The last three are what it spends beyond the moments form.
    projection: float  # batch × pixels × width × channels
    product: float  # batch × pixels × width
    traffic: float  # batch × pixels × channels
    weights: float  # width × channels
    calls: float  # once

    def of(self, problem: Problem) -> tuple[float, float]:
        (batch, channels, pixels, *_), width = problem.image, problem.width
        contraction = min(batch * self.through_s, batch * self.through_k + self.building_k)
        moments = channels * channels * (batch * (pixels * self.covariance + self.packing) + width * contraction)
        per_pixel = width * (channels * self.projection + self.product) + channels * self.traffic
        return moments, batch * pixels * per_pixel + width * channels * self.weights + self.calls
