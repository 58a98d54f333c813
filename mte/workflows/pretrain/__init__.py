"""`mte pretrain`: a recipe is assembled, then trained or only planned."""
