"""The mathematics of `mte explore`: groups of copies, odd images, doubtful labels and a map."""
