"""The stages of CG-NeRF."""
