"""The segmentation probe: images with masks, a classifier on each patch, and mIoU."""
