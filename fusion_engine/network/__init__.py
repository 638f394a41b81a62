"""A small U-Net, and its use to correct the errors of label fusion."""
