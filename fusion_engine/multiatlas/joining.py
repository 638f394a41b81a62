"""Join the atlases of several libraries and manifests into one set."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from fusion_engine.core.images import Scan
from fusion_engine.io.atlases import check_modalities, validate_atlases

log = logging.getLogger(__name__)


def join_atlases(sets: Sequence[Sequence[Scan]]) -> list[Scan]:
    """Concatenate and validate `sets` of atlases in the canonical orientation.

    A later atlas with the id and the image of an earlier one replaces it, as corrected labels should. With only
    its id, it is renamed.
    """
    joined: dict[str, Scan] = {}
    first = sets[0][0]
    for atlas in (atlas for atlases in sets for atlas in atlases):
        check_modalities(atlas, len(first.channels), first.modalities)
        if (earlier := joined.get(atlas.id)) and np.array_equal(earlier.image.voxels, atlas.image.voxels):
            log.info("atlas %s is given twice, so its later labels are used", atlas.id)
        elif earlier:
            atlas = replace(atlas, id=make_unique_id(atlas.id, joined))
        joined[atlas.id] = atlas
    return validate_atlases(list(joined.values()))


def make_unique_id(atlas_id: str, used_ids: Collection[str]) -> str:
    """Return `atlas_id` with the lowest number that makes it differ from `used_ids` in any letter case."""
    used = {name.casefold() for name in used_ids}
    return next(name for number in count(2) if (name := f"{atlas_id}_{number}").casefold() not in used)
