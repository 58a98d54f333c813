"""Multi-Token Enhancing (Li, Hu, Yin and Cheng, 2024): the auxiliary parts, and their fusion."""
