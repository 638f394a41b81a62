"""The status of a prediction: what is measured, its calibration on the training images, and the check."""
