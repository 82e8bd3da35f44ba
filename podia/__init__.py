"""Turn a text prompt into a 3D generator, with images, videos and meshes."""
