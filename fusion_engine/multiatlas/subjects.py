"""Find the atlases in memory that are of one person, so that validation never separates them."""

import logging
from collections.abc import Sequence

from natsort import natsort_keygen

from fusion_engine.core.images import Scan
from fusion_engine.multiatlas.fingerprint import Fingerprint, find_copies, group_indices, list_acquisition_pairs
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)


def group_subjects(atlases: Sequence[Scan], fingerprints: Sequence[Fingerprint] = ()) -> list[list[int]]:
    """Group the indices of the `atlases` that have the same subject or, where that is unknown, acquisition.

    Their `fingerprints` are computed if they are needed and not given.
    """
    subjects = [atlas.subject for atlas in atlases]
    pairs = [(index, subjects.index(subject)) for index, subject in enumerate(subjects) if subject]
    if not all(subjects):
        acquisitions = list_acquisition_pairs(fingerprints or _compute_fingerprints(atlases))
        pairs += [(first, second) for first, second in acquisitions if not (subjects[first] and subjects[second])]
    return group_indices(len(atlases), pairs)


def number_subjects(atlases: Sequence[Scan], linked_ids: Sequence[tuple[str, str]] = ()) -> list[int]:
    """Return each atlas's subject, numbered from 1 by name. Subjects that have the same image count as one.

    `linked_ids` are further pairs of atlases that are of one person.
    """
    fingerprints, indices = _compute_fingerprints(atlases), {atlas.id: index for index, atlas in enumerate(atlases)}
    first_indices = {index: group[0] for group in group_subjects(atlases, fingerprints) for index in group}
    pairs = [*first_indices.items(), *((indices[a], indices[b]) for a, b in linked_ids if {a, b} <= indices.keys())]
    copies = {
        (min(index, original), max(index, original))
        for index, originals in enumerate(map_parallel(lambda atlas: find_copies(atlas.image, fingerprints), atlases))
        for original in originals
        if first_indices[index] != first_indices[original]
    }
    for first, second in sorted(copies):
        log.warning("%s and %s are the same image, so they share a fold", atlases[first].id, atlases[second].id)
    sort_keys = list(map(natsort_keygen(), (atlas.subject or atlas.id for atlas in atlases)))
    groups = sorted(group_indices(len(atlases), [*pairs, *copies]), key=lambda group: min(sort_keys[i] for i in group))
    numbers = {index: number for number, group in enumerate(groups, 1) for index in group}
    return [numbers[index] for index in range(len(atlases))]


def _compute_fingerprints(atlases: Sequence[Scan]) -> list[Fingerprint]:
    return map_parallel(Fingerprint.from_image, [atlas.image for atlas in atlases])
