"""`mte study`: arms and seeds are trained, scored and compared."""
