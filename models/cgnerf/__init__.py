"""CG-NeRF: 3D-aware images from a picture or a text. Section numbers refer to its supplement."""
