"""Run any fusion method of the registry through one interface."""

import logging
from pkgutil import resolve_name

from fusion_engine.core.probabilities import Probabilities, Votes
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.settings import FusionSettings, ResolvedSettings

log = logging.getLogger(__name__)


def fuse_labels(problem: FusionProblem, settings: FusionSettings) -> Probabilities:
    """Fuse the atlases' labels. A voxel on which all atlases agree takes their label; ties go to the lowest."""
    resolved = settings.resolve_defaults(problem)
    probabilities = _run_method(problem, settings, resolved)
    if resolved.background_weight == 1 and not resolved.intensity_prior:
        return probabilities
    from fusion_engine.fusion.priors import apply_priors

    return apply_priors(probabilities, problem, resolved.background_weight, resolved.intensity_prior)


def _run_method(problem: FusionProblem, settings: FusionSettings, resolved: ResolvedSettings) -> Probabilities:
    from fusion_engine.fusion.consensus import assign_argmax, split_by_consensus  # imports Numba, which is slow

    function_name = f"{__package__}.{settings.implementation.function}"
    if problem.is_partial:
        from fusion_engine.fusion.partial.methods import fuse_partial_labels

        return fuse_partial_labels(problem, resolved, resolve_name(function_name))
    predicted, non_consensus = split_by_consensus(problem)
    log.debug("Fusing %d non-consensus voxels", len(non_consensus))
    if len(non_consensus) == 0:
        return Probabilities(predicted, Votes.from_chunks([]))
    votes = resolve_name(function_name)(problem, resolved, non_consensus)
    assign_argmax(votes, predicted)
    return Probabilities(predicted, votes)
