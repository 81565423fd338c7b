"""Colours that stay distinct under the common kinds of colour blindness."""

import itertools
from collections.abc import Iterable

# Okabe and Ito's palette, with its oranges last because heat is orange.
_DEVICES = ("#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#D55E00", "#555555")

# Darker at every step, so that it reads in grey too. Black text is legible on all of them.
HEAT = ("#FFFFFF", "#FFF4E3", "#FEE6C4", "#FDD29E", "#FDB97D", "#FC9A5E", "#F47B4A")
# For a dark page: brighter at every step, and white text is legible on all of them.
DARK_HEAT = ("#1B212C", "#332A27", "#4B3224", "#653A20", "#80421C", "#9C4917", "#B84E10")


def device_colours(devices: Iterable[str]) -> dict[str, str]:
    return dict(zip(sorted(set(devices)), itertools.cycle(_DEVICES)))


def heat(seconds: float, hottest: float) -> str:
    return HEAT[round(seconds / hottest * (len(HEAT) - 1))] if hottest else HEAT[0]
