import logging

import numpy as np

import fusion_engine as fe


def test_patch_ants_reaches_local_joint_label_fusion(restorable_antspy, caplog, tmp_path):
    ants = restorable_antspy
    radius = np.hypot(*(np.indices((48, 48)) - 24))
    labels = (radius < 12).astype("float32") + (radius < 6)
    image = 100 * labels + np.random.default_rng(0).normal(0, 5, labels.shape).astype("float32")
    atlas_images, atlas_labels = (
        [ants.from_numpy(np.roll(array, shift, 0)) for shift in (-2, 1, 2)] for array in (image, labels)
    )
    fe.patch_ants()
    with caplog.at_level(logging.INFO, "fusion_engine"):
        result = ants.local_joint_label_fusion(
            ants.from_numpy(image),
            [1, 2],
            None,
            ants.from_numpy(labels),
            atlas_images,
            atlas_labels,
            submask_dilation=4,
            reg_iterations=(2, 0),
            aff_iterations=(20, 10, 0, 0),
            max_lab_plus_one=True,
            output_prefix=f"{tmp_path}/",
        )
    assert any(record.name.startswith("fusion_engine.") for record in caplog.records)
    fused = result["ljlf"]["segmentation"].numpy()
    np.testing.assert_allclose(
        np.bincount(fused.astype(int).ravel())[1:], np.bincount(labels.astype(int).ravel())[1:], 0.1
    )
    assert ants.joint_label_fusion is ants.segmentation.joint_label_fusion is fe.joint_label_fusion
