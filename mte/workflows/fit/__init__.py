"""`mte fit`: from many images and a few labels to a classifier."""
