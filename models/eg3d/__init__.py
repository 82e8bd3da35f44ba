"""EG3D: a tri-plane generator, its dual discriminator and their training."""
