"""The table of fusion methods. It imports none of them, so that settings can be validated without Numba."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """A fusion method. `function(problem, resolved_settings, voxels) -> Votes` fuses the non-consensus voxels."""

    function: str  # "module:name" inside this package, imported on first use
    summary: str
    parameters: tuple[str, ...] = ()  # the settings that it uses
    is_local: bool = True  # whether voxels far from every label can be cropped without effect

    @property
    def uses_intensities(self) -> bool:
        return "patch" in self.parameters


_WINDOWS = ("patch", "search")
_FEATURES = ("features", "feature_weights")
_JOINT = ("alpha", "beta", "sharpness", "control_spacing", "background_weight", "intensity_prior")

METHODS = {
    "mv": Method("majority:fuse_majority", "majority vote"),
    "staple": Method("staple:fuse_staple", "multi-label STAPLE", is_local=False),
    "pb": Method("patch_vote:fuse_patches", "vote of similar patches", (*_WINDOWS, "candidates", "bandwidth")),
    "pbaf": Method(
        "patch_vote:fuse_patches",
        "vote of similar patches, on augmented features",
        (*_WINDOWS, *_FEATURES, "candidates", "bandwidth"),
    ),
    "svmaf": Method(
        "svm_vote:fuse_svm",
        "local support vector machines, on augmented features",
        (*_WINDOWS, *_FEATURES, "candidates", "gamma", "cost", "control_spacing"),
    ),
    "jlf": Method("joint.methods:fuse_joint", "joint label fusion", (*_WINDOWS, *_JOINT)),
    "jlf-af": Method(
        "joint.methods:fuse_joint_features",
        "joint label fusion of the patches with the nearest augmented features",
        (*_WINDOWS, *_FEATURES, *_JOINT),
    ),
}
DEFAULT_METHOD = "jlf"
