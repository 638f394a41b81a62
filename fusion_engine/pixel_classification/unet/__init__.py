"""The U-Net as a pixel classifier."""
