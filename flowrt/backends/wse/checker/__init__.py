"""Validates and scores placements. It shares no code with the placer, so no bug is in both."""

from flowrt.backends.wse.checker.faults import IllegalPlacement
from flowrt.backends.wse.checker.floorplan import check_floorplan
from flowrt.backends.wse.checker.paint import Score, check_paint

__all__ = ["IllegalPlacement", "Score", "check_floorplan", "check_paint"]
