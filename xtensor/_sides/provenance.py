"""Says which side made a run, on what hardware and with which versions."""

from __future__ import annotations

import dataclasses

from xtensor._records.archive import JsonObject


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Who made a run. If the run is `simulated`, `modelled` names the parts that were not executed."""

    label: str
    hardware: str
    versions: dict[str, str]
    simulated: bool = False
    modelled: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: JsonObject) -> Provenance:
        return cls(
            simulated=bool(data.get("simulated")),
            modelled=tuple(map(str, data.get("modelled", ()))),
            label=str(data["label"]),
            hardware=str(data["hardware"]),
            versions=dict(data["versions"]),
        )

    @property
    def caveats(self) -> list[str]:
        """What a reader of any verdict on this run must know."""
        lines = []
        if self.simulated:
            lines.append(f"{self.label} is simulated: CUDA's kernels ran on the CPU, not on a GPU.")
        if self.modelled:
            parts = ", ".join(self.modelled)
            lines.append(f"The verdict rests on these, which were modelled and not executed: {parts}.")
        return lines

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        details = "; ".join(part for part in (self.hardware, versions) if part)
        return f"{self.label} ({details})"
