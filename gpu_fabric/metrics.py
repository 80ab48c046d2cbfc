"""A metric's name, meaning and labels, declared once for the process that serves it and for the reference."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily


class Declared(NamedTuple):
    name: str
    about: str
    labels: tuple[str, ...]

    def gauge(self, values: Mapping[Any, float]) -> Metric:
        """`values` is keyed by tuples of the labels' values."""
        gauge = GaugeMetricFamily(self.name, self.about, labels=self.labels)
        for key, value in values.items():
            gauge.add_metric(list(map(str, key)), value)
        return gauge


class Catalogue(list[Declared]):
    def declare(self, name: str, about: str, *labels: str) -> Declared:
        self.append(Declared(f"gpu_fabric_{name}", about, labels))
        return self[-1]
